"""Index arithmetic against Python's integers. FUSION_FUZZ_SEEDS sets how many random programs are tried."""

import math
import operator
import os
import random

import pytest

from fusion.ir import index
from fusion.ir.arithmetic import in_range, substitute
from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import FALSE, ONE, TRUE, ZERO, as_index, symbol, variable

SEEDS = int(os.environ.get("FUSION_FUZZ_SEEDS", "120"))
POINTS = 24
SIZES = (1, 2, 2, 3, 4, 4, 6, 8, 8, 16, 32)


class Program:
    """Random expressions, each beside its values at a few points as plain integer arithmetic gives them."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.values = {}
        self.symbols = [self.new_symbol(name) for name in "mn"]
        self.shift = self.record(symbol("shift"), [self.random.randint(-9, 9) for _ in range(POINTS)])
        self.variables = [self.new_variable(name) for name in "ijk"]
        leaves = [leaf for leaf in (*self.symbols, self.shift, *self.variables) if not leaf.is_constant]
        self.points = [{leaf: self.values[leaf][point] for leaf in leaves} for point in range(POINTS)]
        self.evaluators = [Evaluator(point) for point in self.points]

    def record(self, x, values):
        self.values.setdefault(x, values)
        return x

    def constant(self, value):
        return self.record(as_index(value), [value] * POINTS)

    def new_symbol(self, name):
        low, step = self.random.choice((0, 1, 1, 2, 8)), self.random.choice((1, 1, 2, 4, 8))
        values = [(-(-max(low, 1) // step) + self.random.choice((0, 0, 1, 2, 5))) * step for _ in range(POINTS)]
        return self.record(symbol(name, low=low, multiple_of=step), values)

    def new_variable(self, name):
        extent = self.extent()
        values = [self.random.choice((0, size - 1, self.random.randrange(size))) for size in self.values[extent]]
        return self.record(variable(name, extent), values)

    def extent(self):
        """Something positive and free of variables."""
        number, size = self.constant(self.random.choice(SIZES)), self.random.choice(self.symbols)
        match self.random.randrange(9):
            case 0 | 1:
                return size
            case 2:
                return self.apply(operator.mul, operator.mul, size, self.random.choice((number, *self.symbols)))
            case 3:
                return self.apply(index.ceil_divide, lambda a, b: -(-a // b), size, number)
            case 4:
                return self.apply(operator.add, operator.add, size, number)
        return number

    def divisor(self):
        extent = self.extent()
        return self.apply(operator.neg, operator.neg, extent) if self.random.random() < 0.15 else extent

    def apply(self, build, reference, *args):
        result = build(*args)
        expected = list(map(reference, *(self.values[arg] for arg in args)))
        if hasattr(self, "evaluators"):
            assert self.evaluate(result) == expected, f"{build.__name__}{args} gave {result}"
        return self.record(result, expected)

    def evaluate(self, x):
        return [evaluate(x) for evaluate in self.evaluators]

    def expression(self, depth):
        if depth == 0:
            number = self.constant(self.random.randint(-9, 17))
            return self.random.choice((*self.variables, *self.variables, *self.symbols, self.shift, number))
        x = self.expression(depth - 1)
        match self.random.randrange(14):
            case 0 | 1 | 2:
                scaled = self.apply(operator.mul, operator.mul, x, self.extent())
                return self.apply(operator.add, operator.add, scaled, self.expression(self.random.randrange(depth)))
            case 3:
                op = self.random.choice((operator.add, operator.sub, operator.sub, operator.mul))
                return self.apply(op, op, x, self.expression(self.random.randrange(depth)))
            case 4 | 5 | 6 | 7:
                op = self.random.choice((operator.floordiv, operator.mod))
                return self.apply(op, op, x, self.divisor())
            case 8:
                op, divisor = self.random.choice((operator.floordiv, operator.mod)), self.expression(depth // 2)
                return self.apply(op, op, x, divisor) if all(self.values[divisor]) else x
            case 9:
                build, reference = self.random.choice(((index.minimum, min), (index.maximum, max)))
                return self.apply(build, reference, x, self.expression(depth - 1))
            case 10 | 11:
                return self.past_aligned_start(x)
        return self.relayout(x)

    def past_aligned_start(self, y):
        """`y - y % m + lane`, or something nearly of that form, and perhaps its quotient or remainder."""
        modulus = self.constant(self.random.choice(SIZES)) if self.random.random() < 0.7 else self.divisor()
        residue = self.apply(operator.mod, operator.mod, y, modulus)
        for _ in range(self.random.choice((0, 0, 0, 1))):
            residue = self.apply(operator.mul, operator.mul, residue, self.constant(self.random.choice((-1, 2, 3))))
        start = self.apply(operator.sub, operator.sub, y, residue)
        check_multiples(self, start)
        x = self.apply(operator.add, operator.add, start, self.expression(self.random.randrange(2)))
        divisor = self.random.choice((modulus, self.constant(self.random.choice((2, 4, -2))), self.divisor()))
        return self.random.choice([x, *(self.apply(op, op, x, divisor) for op in (operator.floordiv, operator.mod))])

    def relayout(self, x):
        """Takes a position apart by one shape, and puts it together by the same or a nearly equal one."""
        shape = [self.extent() for _ in range(self.random.randint(2, 3))]
        digits = index.unflatten(x, shape)
        for dim, digit in enumerate(digits):
            expected = []
            for point, position in enumerate(self.values[x]):
                sizes = [self.values[extent][point] for extent in shape]
                expected.append(position // math.prod(sizes[dim + 1 :]) % sizes[dim])
                if not 0 <= position < math.prod(sizes):
                    expected[-1] = self.evaluators[point](digit)  # Out of range, nothing is promised.
            assert self.evaluate(digit) == expected, f"digit {dim} of {x} in {shape} is {digit}"
            self.record(digit, expected)
        if self.random.random() < 0.3:
            shape[self.random.randrange(len(shape))] = self.extent()

        def horner(*numbers):
            total = 0
            for digit, size in zip(numbers[: len(shape)], numbers[len(shape) :]):
                total = total * size + digit
            return total

        return self.apply(lambda *_: index.flatten(digits, shape), horner, *digits, *shape)


def check_multiples(program, x):
    for size in set(SIZES):
        assert not index.is_multiple(x, size) or math.gcd(*program.values[x]) % size == 0, f"{size} does not divide {x}"


def check_facts(program, x):
    check_multiples(program, x)
    values = program.values[x]
    low, high = index.bounds(x)
    assert low <= min(values) and max(values) <= high, f"{x} leaves [{low}, {high}]"
    divisor = index.known_divisor(x)
    assert math.gcd(divisor, *values) == divisor, f"{divisor} does not divide {x}"
    for over in (None, frozenset(program.random.sample(program.variables, 2))):
        least, greatest = (index.extreme(x, upper, over) for upper in (False, True))
        assert all(map(operator.le, program.evaluate(least), values)), f"{x} falls below {least}"
        assert all(map(operator.ge, program.evaluate(greatest), values)), f"{x} rises above {greatest}"
    for var in x.variables:
        rest = substitute(x, {var: ZERO})
        assert program.evaluate(rest) == [Evaluator({**point, var: 0})(x) for point in program.points], (
            f"{x} at {var}=0"
        )
        if (stride := index.stride_of(x, var)) is not None:
            assert var not in stride.variables
            terms = zip(program.evaluate(stride), program.values[var], program.evaluate(rest))
            assert [step * count + start for step, count, start in terms] == values, f"{x} by {var} is not {stride}"


@pytest.mark.parametrize("share", range(4))
def test_random_expressions_keep_their_values(share):
    for seed in range(share, SEEDS, 4):
        program = Program(seed)
        for depth in (1, 2, 2, 3, 3):
            x = program.expression(depth)
            check_facts(program, x)
            for limit in (program.extent(), program.expression(1), program.constant(0)):
                program.apply(index.less, operator.lt, x, limit)
                program.apply(index.less, operator.lt, limit, x)


n = symbol("n", low=2)
width = symbol("width", low=8, multiple_of=8)
position = variable("position", n * width)
block, thread, lane = variable("block", n), variable("thread", 128), variable("lane", 8)


def test_polynomials_have_one_form():
    assert (n + 1) * (n - 1) is n * n - 1
    assert block * n + lane - n * block is lane
    assert variable("only", 1) is ZERO


@pytest.mark.parametrize("divisor", [as_index(7), width, width * 3])
def test_quotient_and_remainder_recombine(divisor):
    assert position // divisor * divisor + position % divisor is position


@pytest.mark.parametrize("shape", [(n, width), (n, as_index(3), width), (n, ONE, width, as_index(5))])
def test_flatten_undoes_unflatten(shape):
    flat = variable("flat", index.product(shape))
    assert index.flatten(index.unflatten(flat, shape), shape) is flat


def test_unflatten_undoes_flatten():
    shape = (n, as_index(128), width)
    digits = (block, thread, variable("column", width))
    assert index.unflatten(index.flatten(digits, shape), shape) == digits


@pytest.mark.parametrize("row", [as_index(24), width])
def test_a_vector_stays_in_one_row(row):
    start = (block * 128 + thread) * 8
    assert lane not in ((start + lane) // row).variables
    assert index.stride_of((start + lane) % row, lane) is ONE


def test_a_vector_may_cross_rows_of_unknown_length():
    assert lane in ((thread * 8 + lane) // n).variables
    assert index.stride_of((thread * 8 + lane) % n, lane) is None


def test_a_vector_at_an_aligned_start_has_one_quotient():
    y = block * n + 3
    start = y - y % 8
    assert index.is_multiple(start, 4) and not index.is_multiple(start, 16)
    assert (start + lane) % 8 is lane
    assert lane not in ((start + thread * 8 + lane) // 8).variables


def test_blocks_of_a_run_time_extent_have_one_form():
    assert position % width % 8 is position % 8
    assert position % width // 8 is position // 8 % (width // 8)


def test_ranges_decide_tests():
    assert in_range(thread * 8 + lane, as_index(1024)) is TRUE
    assert index.less(block * 128 + thread, n * 128) is TRUE
    assert index.less(position % width, width) is TRUE
    assert index.less(position // width, n) is TRUE
    assert index.less(lane, 0) is FALSE
    assert not index.less(thread * 8 + lane, 1023).is_constant


def test_a_vector_shares_one_test_only_if_its_width_divides_the_extent():
    assert index.less(thread * 8 + lane, width).variables == {thread}
    assert index.less(thread * 8 + lane, n).variables == {thread, lane}


def test_the_last_iteration_of_a_merged_loop_is_not_its_extreme():
    merged = variable("merged", 8)
    assert index.extreme(merged % 3, upper=True) is as_index(2)


def test_known_divisibility_cancels():
    assert width // 8 * 8 is width
    assert width % 4 is ZERO
    assert index.known_divisor(width * 6 + thread * 16) == 16
    assert n // 8 * 8 is not n


def test_division_floors():
    assert (as_index(-7) // 2, as_index(-7) % 2) == (as_index(-4), ONE)


def test_digits_of_negative_radix_keep_their_values():
    x = variable("x", 24)
    for d, e in ((2, -2), (-2, -3), (-2, 3)):
        for value in range(24):
            evaluate = Evaluator({x: value})
            assert evaluate(x // d % e * d + x % d) == value // d % e * d + value % d
            assert evaluate(x % (d * e) // d) == value % (d * e) // d


def test_dense_strides_follow_the_order():
    assert index.dense_strides((n, as_index(3), width), order=(0, 2, 1)) == (width * 3, ONE, as_index(3))


@pytest.mark.parametrize("width", [4099, 16930, 4100])
def test_a_row_that_starts_early_has_whole_vectors_and_whole_counters(width):
    row, lane = variable("row", 100), variable("lane", 8)
    start = row * width - row * width % 8
    assert index.is_multiple(start, 8)
    assert (start + lane) % 4 is lane % 4
