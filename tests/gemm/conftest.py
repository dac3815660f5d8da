import pytest
from gemm.place import Place

import fusion.gemm as deep_gemm


@pytest.fixture
def place(backend):
    with deep_gemm.backend(backend.name):
        yield Place(backend)
    deep_gemm.set_num_sms(0)
    deep_gemm.set_tc_util(0)
    deep_gemm.set_pdl(False)
    deep_gemm.set_ignore_compile_dims(False)
    deep_gemm.use_deterministic_algorithms(False)
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)
