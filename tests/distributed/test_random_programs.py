from distributed.fuzzing import check_programs


def test_randomly_sharded_programs_match_one_device(four):
    assert min(four.run(check_programs, range(10, 18), "aten")) >= 8
