import math
import re

import pytest
import torch

from fusion import DataType, FusionDefinition, ops

Half, Int = DataType.Half, DataType.Int
HEADS = (2, 2, 8, 8)


class Inputs:
    """Declares inputs tersely: `t(2, 3)` is a tensor."""

    def __init__(self, fd):
        self.fd = fd

    def __call__(self, *shape, dtype=DataType.Float):
        return self.fd.define_tensor(shape, dtype=dtype)

    def index(self, *shape):
        return self(*shape, dtype=Int)

    def size(self):
        return self.fd.define_scalar(Int)


def write_twice(t):
    x = t(2)
    t.fd.add_output(ops.neg(x), x)
    t.fd.add_output(ops.abs(x), x)


WRONG_TYPES = {
    "sum: each entry of dims must be an int, but got the float 1.0": lambda t: ops.sum(t(2, 3), [1.0]),
    "sum: dims must be a list or a tuple, but got the int 0": lambda t: ops.sum(t(2, 3), dims=0),
    "unexpected keyword argument 'axis'": lambda t: ops.sum(t(2, 3), axis=0),
    "unexpected keyword argument 'alpha'": lambda t: ops.add(t(2), t(2), alpha=2),
    "add: takes 2 operands, but got 1": lambda t: ops.add(t(2)),
    "add: operand 1 must fit in 64 bits": lambda t: ops.add(t(2), 2**64),
    "add: operand 1 must be a handle or a number, but got the Tensor": lambda t: ops.add(t(2), torch.ones(2)),
    "reshape: each entry of new_shape must be an int": lambda t: ops.reshape(t(4), [2.0, 2]),
    "permute: arg must be a tensor handle": lambda t: ops.permute(t.size(), []),
    "select: index must be a handle": lambda t: ops.select(t(4), 1, 0),
    "scatter: src must be a handle": lambda t: ops.scatter(t(4), t.index(2), 1.0, 0),
    "embedding_fwd: max_norm must be a handle": lambda t: ops.embedding_fwd(t.index(2), t(4, 4), max_norm=1.0),
    "topk: k must be a handle": lambda t: ops.topk(t(4), 1),
    "triu: diagonal must be an int": lambda t: ops.triu(t(2, 2), t.size()),
    "sum: keepdim must be a bool, but got the int 2": lambda t: ops.sum(t(2, 3), 0, 2),
    "cast: dtype must be a DataType": lambda t: ops.cast(t(2), torch.float16),
    "define_tensor: each entry of shape must be an int": lambda t: t(2.0),
    "from_pytorch: tensor must be a torch.Tensor": lambda t: t.fd.from_pytorch([1.0]),
}

WRONG_VALUES = {
    "define_tensor: a size must be -1 or more, but the shape is [-2]": lambda t: t(-2),
    "contiguity has length 1, but the tensor has rank 2": lambda t: t.fd.define_tensor([2, 3], [True]),
    "stride_order has length 1, but the tensor has rank 2": lambda t: t.fd.define_tensor([2, 3], stride_order=[0]),
    "strides has length 1, but the tensor has rank 2": lambda t: t.fd.define_tensor([2, 3], [1]),
    "dim 0 has size 1, so its contiguity must be None": lambda t: t.fd.define_tensor([1, 3], [True, True]),
    "stride_order [0, 0] has a repeat": lambda t: t.fd.define_tensor([2, 3], stride_order=[0, 0]),
    "stride_order [0, 2] is out of range": lambda t: t.fd.define_tensor([2, 3], stride_order=[0, 2]),
    "strides cannot be negative": lambda t: t.fd.define_tensor([2], [-1]),
    "is_cpu is for 0-d tensors": lambda t: t.fd.define_tensor([2], is_cpu=True),
    "add_output: an output must be a tensor": lambda t: t.fd.add_output(t.size()),
    "alias_input must be a tensor input": lambda t: t.fd.add_output(t(2), ops.neg(t(2))),
    "the output has rank 1, but input 1 has rank 2": lambda t: t.fd.add_output(t(2), t(2, 2)),
    "of input 1 and of the output must agree, but are 3 and 2": lambda t: t.fd.add_output(t(2), t(3)),
    "its dim 0 is expanded": lambda t: t.fd.add_output(t(2), t.fd.define_tensor([2], [None])),
    "another output is already written into input 0": write_twice,
    "add: the sizes in dim 1 must agree, but are 3 and 4": lambda t: ops.add(t(2, 3), t(4)),
    "where: the condition must be Bool, but is Float": lambda t: ops.where(t(2), 1, 0),
    "bitwise_and: the operands must be bool or integer, but got Float and Int": lambda t: ops.bitwise_and(t(2), 1),
    "bitwise_left_shift: the operands must be integer": lambda t: ops.bitwise_left_shift(t(2), 1),
    "gcd: the operands must be integer, but got Int and Double": lambda t: ops.gcd(t.index(2), 1.0),
    "imag: the operand must be complex, but is Float": lambda t: ops.imag(t(2)),
    "nextafter: the operands must be Float or Double, but are Half": lambda t: ops.nextafter(t(2, dtype=Half), 0.0),
    "nextafter: the operands must be float, but got Int and Int": lambda t: ops.nextafter(t.index(2), 0),
    "cast: there is no cast from Int to Float8_e5m2": lambda t: ops.cast(t.index(2), DataType.Float8_e5m2),
    "add: UInt64 and Int have no common type": lambda t: ops.add(t(2, dtype=DataType.UInt64), t.index(2)),
    "clamp: the lower bound must be a scalar": lambda t: ops.clamp(t(2), t(2), None),
    "threshold: the threshold must be a scalar": lambda t: ops.threshold(t(2), t(2), 0),
    "sum: dims [2] is out of range for a tensor of rank 2": lambda t: ops.sum(t(2, 3), 2),
    "sum: dims [1, -1] has a repeat": lambda t: ops.sum(t(2, 3), [1, -1]),
    "sum: there must be a dim to reduce": lambda t: ops.sum(t(2), []),
    "max: there must be a dim to reduce": lambda t: ops.max(t()),
    "min: the result keeps the type Float, so dtype cannot be Half": lambda t: ops.min(t(2), dtype=Half),
    "var: correction cannot be negative, but is -1": lambda t: ops.var(t(2), [0], -1),
    "var_mean: Half is too narrow": lambda t: ops.var_mean(t(2, dtype=Half), [0]),
    "welford: the tensor must have a dim": lambda t: ops.welford(t(), [0]),
    "size: dim -3 is out of range for a tensor of rank 2": lambda t: ops.size(t(2, 3), -3),
    "has 1 False entries, but the tensor has rank 2": lambda t: ops.broadcast(t(2, 3), [True, False]),
    "broadcast_dims has length 2, but the tensor has rank 1": lambda t: ops.broadcast_in_dim(t(2), [2, 2], [0, 1]),
    "broadcast_dims [0, 0] has a repeat": lambda t: ops.broadcast_in_dim(t(2, 2), [2, 2], [0, 0]),
    "broadcast_in_dim: shape has length 1": lambda t: ops.broadcast_in_dim(t(2, 2), [2], [0, 1]),
    "expand: shape has length 1, but the tensor already has rank 2": lambda t: ops.expand(t(2, 2), [2]),
    "expand: the sizes in dim 0 must agree, but are 4 and 2": lambda t: ops.expand(t(2), [4]),
    "expand: dim 0 would have the negative size -2": lambda t: ops.expand(t(1), [-2]),
    "squeeze: dim 0 must be a broadcast dim of size 1, but has size 2": lambda t: ops.squeeze(t(2), [0]),
    "but has size in0.size0": lambda t: ops.squeeze(t(-1), [0]),
    "needs squeeze_expanded=True": lambda t: ops.squeeze(ops.expand(t(1), [3]), [0]),
    "reshape: only one size can be -1": lambda t: ops.reshape(t(4), [-1, -1]),
    "reshape: the tensor has 6 elements, but new_shape has 8": lambda t: ops.reshape(t(6), [2, 4]),
    "has 6 elements, which is not a multiple of 4": lambda t: ops.reshape(t(6), [-1, 4]),
    "reshape: the size -1 is ambiguous": lambda t: ops.reshape(t(0), [-1, 0]),
    "must be an integer, but is Bool": lambda t: ops.reshape(t(4), [t.fd.define_scalar(DataType.Bool)]),
    "permute: dims [0, 0] has a repeat": lambda t: ops.permute(t(2, 3), [0, 0]),
    "stride_order: [0, 2] is not a permutation": lambda t: ops.stride_order(t(2, 3), [0, 2]),
    "slice: start_indices has length 1": lambda t: ops.slice(t(2, 3), [0], [1, 1]),
    "dim 0 has start -1 and end 2": lambda t: ops.slice(t(4), [-1], [2]),
    "dim 0 has start 3 and end 2": lambda t: ops.slice(t(4), [3], [2]),
    "slice: strides must be 1, but that of dim 0 is 2": lambda t: ops.slice(t(4), [0], [4], [2]),
    "start 0 and end 5 do not lie in dim 0, of size 4": lambda t: ops.slice(t(4), [0], [5], manual_normalization=True),
    "pad: pad_widths must be pairs for at most 2 dims, but has length 3": lambda t: ops.pad(t(2, 2), [1, 1, 1]),
    "pad: pad_widths must be pairs for at most 1 dims, but has length 4": lambda t: ops.pad(t(2), [1] * 4),
    "pad: a tensor of Float cannot be padded with a value of Int": lambda t: ops.pad(t(2), [1, 1], 0),
    "pad: dim 0 would have the negative size -1": lambda t: ops.pad(t(2), [-2, -1]),
    "cat: the list of tensors is empty": lambda t: ops.cat([]),
    "tensor 0 is Float[2] and tensor 1 is Half[2]": lambda t: ops.cat([t(2), t(2, dtype=Half)]),
    "tensor 0 is Float[2] and tensor 1 is Float[2, 2]": lambda t: ops.cat([t(2), t(2, 2)]),
    "dim 1 of tensors 0 and 1 must agree, but are 3 and 4": lambda t: ops.cat([t(2, 3), t(2, 4)]),
    "manual_padding needs results of pad": lambda t: ops.cat([t(2)], manual_padding=True),
    "tensor 1 must be padded to start at 2 of 4": lambda t: ops.cat([ops.pad(t(2), [0, 2])] * 2, manual_padding=True),
    "triu: the tensor must have rank 2 or more": lambda t: ops.triu(t(2)),
    "gather: index has rank 1, but arg has rank 2": lambda t: ops.gather(t(2, 3), t.index(2), 0),
    "gather: index has size 4 in dim 1, but arg has only 3": lambda t: ops.gather(t(2, 3), t.index(2, 4), 0),
    "gather: index must be an integer tensor, but is Float": lambda t: ops.gather(t(2), t(2), 0),
    "gather: dim 0 has size 0, so every index is out of range": lambda t: ops.gather(t(0), t.index(2), 0),
    "take_along_axis: index has rank 1, but arg has rank 2": lambda t: ops.take_along_axis(t(2, 3), t.index(2), 0),
    "scatter: index has rank 1, but src has rank 2": lambda t: ops.scatter(t(4), t.index(2), t(2, 2), 0),
    "scatter: index has size 3 in dim 0, but src has only 2": lambda t: ops.scatter(t(4), t.index(3), t(2), 0),
    "scatter: arg is Float, but src is Half": lambda t: ops.scatter(t(4), t.index(2), t(2, dtype=Half), 0),
    "index_select: a 0-d tensor cannot be indexed": lambda t: ops.index_select(t(), t.index(2), 0),
    "index_select: dim 1 must be a broadcast dim": lambda t: ops.index_select(t(2, 3), t.index(2, 3), 0),
    "select: index 4 is out of range for dim 0, of size 4": lambda t: ops.select(t(4), t.fd.define_scalar(4), 0),
    "their ranks are 1 and 3": lambda t: ops.embedding_fwd(t.index(2), t(2, 2, 2)),
    "full: dim 0 would have the negative size -1": lambda t: ops.full([-1], 0, Int),
    "iota: length must be an integer, but is Double": lambda t: ops.iota(2.0),
    "iota: start must be of the same kind as Int, but is Double": lambda t: ops.iota(2, 0.5),
    "iota: step must be finite, but is inf": lambda t: ops.iota(2, 0.0, math.inf, DataType.Float),
    "iota: step cannot be 0": lambda t: ops.iota(2, 0, 0),
    "cumsum: the tensor must have a dim": lambda t: ops.cumsum(t(), 0),
    "argsort: dim 1 is out of range": lambda t: ops.argsort(t(2), 1),
    "topk: k must be from 0 to 2, the size of dim 0, but is 3": lambda t: ops.topk(t(2), t.fd.define_scalar(3)),
    "topk: k must be from 0 to 2, the size of dim 0, but is -1": lambda t: ops.topk(t(2), t.fd.define_scalar(-1)),
    "topk: k must be an Int, but is Double": lambda t: ops.topk(t(2), t.fd.define_scalar(1.0)),
    "sdpfa_fwd: query must be a float of 16 bits or more, and of rank 4": lambda t: ops.sdpfa_fwd(*[t(2, 2, 8)] * 3),
    "sdpfa_fwd: dtypes and ranks must agree": lambda t: ops.sdpfa_fwd(*[t(*HEADS)] * 2, t(*HEADS, dtype=Half)),
    "a bias or a mask allows no dropout": lambda t: ops.sdpfa_fwd(*[t(*HEADS)] * 4, dropout_p=0.5),
    "dropout_p must be at least 0 and below 1, but is 2.0": lambda t: ops.sdpfa_fwd(*[t(*HEADS)] * 3, dropout_p=2),
    "sdpfa_fwd: mask must be Bool": lambda t: ops.sdpfa_fwd(*[t(*HEADS)] * 5),
    "matmul: arg2 must have a dim, but is 0-d": lambda t: ops.matmul(t(2), t()),
    "matmul: arg1 is Float, but arg2 is Half": lambda t: ops.matmul(t(2), t(2, dtype=Half)),
    "the contracted dim must agree, but are 3 and 1": lambda t: ops.matmul(t(2, 3), t(1, 2)),
    "linear: the weight must have rank 2 or more, but has rank 1": lambda t: ops.linear(t(2, 3), t(3)),
    "linear: arg1 is Float, but bias is Half": lambda t: ops.linear(t(2, 3), t(4, 3), t(4, dtype=Half)),
    "of the bias must agree, but are 4 and 5": lambda t: ops.linear(t(2, 3), t(4, 3), t(5)),
}

# A program, and the inputs that break it. A tuple stands for a tensor of that shape.
WRONG_AT_RUN_TIME = {
    "add: input 1 has size 1 in dim 0, but input 0 fixed that extent to 3": (
        lambda t: ops.add(t(-1), t(-1)),
        (3,),
        (1,),
    ),
    "mul: input 0 has size 3 in dim 0, but it must be 4": (lambda t: ops.mul(t(-1), t(4)), (3,), (4,)),
    "add: size 2 in dim 0 does not broadcast to 4": (lambda t: ops.add(ops.slice(t(-1), [0], [2]), t(4)), (5,), (4,)),
    "reshape: the tensor has 6 elements, but new_shape has 4": (lambda t: ops.reshape(t(-1), [t.size()]), (6,), 4),
    "has 6 elements, which is not a multiple of 4": (lambda t: ops.reshape(t(-1), [-1, 4]), (6,)),
    "squeeze: dim 0 must have size 1, but has size 2": (lambda t: ops.squeeze(ops.slice(t(-1), [0], [2]), [0]), (5,)),
    "start -1 and end 2 do not lie in dim 0": (lambda t: ops.slice(t(4), [t.size()], [2], None, True), (4,), -1),
    "pad: dim 0 would have the negative size -1": (lambda t: ops.pad(t(-1), [-3, 0]), (2,)),
    "cat: input 1 has size 4 in dim 1": (lambda t: ops.cat([t(-1, -1), t(-1, -1)]), (2, 3), (2, 4)),
    "gather: index has size 3 in dim 0, but arg has only 2": (
        lambda t: ops.gather(t(-1, 2), ops.full([3, 2], 0, Int), 1),
        (2, 2),
    ),
    "full: dim 0 would have the negative size -3": (lambda t: ops.full([t.size()], 0, Int), -3),
    "iota: step cannot be 0": (lambda t: ops.iota(3, 0, t.size()), 0),
    "matmul: input 1 has size 4 in dim 0": (lambda t: ops.matmul(t(-1, -1), t(-1, -1)), (2, 3), (4, 2)),
}


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_an_argument_that_fits_no_signature(fd, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        WRONG_TYPES[message](Inputs(fd))


@pytest.mark.parametrize("message", WRONG_VALUES)
def test_an_error_at_the_call(fd, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        WRONG_VALUES[message](Inputs(fd))


@pytest.mark.parametrize("message", WRONG_AT_RUN_TIME)
def test_an_error_at_run_time(message):
    program, *inputs = WRONG_AT_RUN_TIME[message]
    with FusionDefinition() as fd:
        fd.add_output(program(Inputs(fd)))
    with pytest.raises(RuntimeError, match=re.escape(message)):
        fd.execute([torch.ones(each) if isinstance(each, tuple) else each for each in inputs], device="cpu")


def test_a_failed_call_leaves_no_check_behind():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, 2]), fd.define_tensor([-1, 3])
        with pytest.raises(RuntimeError, match="are 2 and 3"):
            ops.add(x, y)
        with pytest.raises(RuntimeError, match="has a repeat"):
            fd.define_tensor([2, 2], stride_order=[0, 0])
        fd.add_output(ops.neg(x))
    assert fd.execute([torch.ones(1, 2), torch.ones(5, 3)])[0].tolist() == [[-1, -1]]


def test_calls_need_an_open_block():
    with FusionDefinition() as fd:
        x = fd.define_tensor([2])
    for name, call in (("neg", lambda: ops.neg(x)), ("add_output", lambda: fd.add_output(x))):
        with pytest.raises(RuntimeError, match=f"{name} was called outside"):
            call()


def test_a_handle_belongs_to_one_definition():
    with FusionDefinition() as first:
        x = first.define_tensor([-1])
    with FusionDefinition() as second:
        for call in (lambda: ops.neg(x), lambda: ops.full(x.shape(), 0, Int), lambda: second.add_output(x)):
            with pytest.raises(RuntimeError, match="belongs to another definition"):
                call()


def test_there_must_be_something_to_execute():
    fd = FusionDefinition()
    with pytest.raises(NotImplementedError, match="nothing has been recorded"):
        fd.execute([])
    with fd:
        fd.define_scalar()
    with pytest.raises(NotImplementedError, match="no outputs"):
        fd.execute([1.0])
    with pytest.raises(ZeroDivisionError), fd:
        fd.add_output(ops.iota(2))
        raise ZeroDivisionError
    with pytest.raises(NotImplementedError, match="nothing has been recorded"):
        fd.execute([])


def test_bad_arguments_of_execute():
    with FusionDefinition() as fd:
        fd.add_output(ops.neg(fd.define_tensor([-1])))
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="_enable_options has the unknown name 'fma'"):
        fd.execute([x], _enable_options=["fma"])
    with pytest.raises(TypeError, match="inputs must be a list"):
        fd.execute(x)
    with pytest.raises(TypeError, match="device must be"):
        fd.execute([x], device=0.5)
    with pytest.raises(RuntimeError, match="1 inputs, but 2 were given"):
        fd.execute([[x, x]])
    assert fd.execute([x])[0].tolist() == [-1, -1]


def test_unknown_back_ends_and_dtypes(fd):
    with pytest.raises(RuntimeError, match=r"there is no back end 'tpu'; the choices are .*aten"):
        FusionDefinition(backend="tpu")
    with pytest.raises(KeyError, match="int16"):
        fd.from_pytorch(torch.zeros(2, dtype=torch.int16))
