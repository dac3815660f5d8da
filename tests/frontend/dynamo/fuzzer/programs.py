"""Draws PyTorch programs from a seed, as source text, with the calls to make and the settings to compile under."""

import contextlib
import random
import re
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from frontend.dynamo.fuzzer import statements as forms
from torch.utils.checkpoint import checkpoint

SIZES = (2, 3, 4, 5, 7, 8, 15, 16, 17, 33, 64)
LARGE = {"n": 2700, "m": 1024, "k": 2}
"""Rows of 4 KB, and over 10 MB of them, which is where a GPU's row kernels start to prefetch."""
MARGIN = 3
"""How much larger in each dim than an argument its memory is. The argument starts up to this far in."""


@dataclass(frozen=True)
class Statement:
    name: str | None
    """None for a write."""
    text: str
    plain: str | None = None
    """The form for the references, if that is another."""
    has_kink: bool = False

    def source(self, *, plain):
        text = self.plain if plain and self.plain else self.text
        return text if self.name is None else f"{self.name} = {text}"


@dataclass(frozen=True)
class Program:
    seed: int
    memories: tuple[str, ...]
    """The shape of each tensor that the arguments are views of, in the sizes `n`, `m` and `k`."""
    arguments: tuple[str, ...]
    """Each a view of a memory, which may depend on the sizes and on `shift`."""
    calls: tuple[dict, ...]
    """The sizes and the shift of each call."""
    statements: tuple[Statement, ...] = ()
    also_returned: tuple[str, ...] = ()
    """What is returned besides the values that nothing uses."""
    dtype: torch.dtype = torch.float32
    is_whole: bool = False
    """Whether the data are small whole numbers, which tie often and exactly."""
    trains: bool = False
    dynamic: bool | None = None
    checkpointed: range = range(0)
    """The statements that run under a checkpoint inside the program."""
    reentrant: bool | None = None
    """The kind of the checkpoint around the compiled program, if there is one."""
    memory_budget: float = 1.0
    cuda_graphs: bool = False

    @property
    def results(self):
        used = {name for each in self.statements for name in names_in(each.text)}
        names = [each.name for each in self.statements if each.name]
        return [name for name in [*self.parameters, *names] if name in self.also_returned or name in {*names} - used]

    @property
    def parameters(self):
        return [f"x{number}" for number in range(len(self.arguments))]

    def source(self, *, plain=False):
        """Defines `program`. The plain one has no checkpoint, and hands its random numbers to `draw`."""
        lines = [each.source(plain=plain) for each in self.statements]
        start, stop = self.checkpointed.start, self.checkpointed.stop
        if (inside := self.statements[start:stop]) and not plain:
            made = [each.name for each in inside]
            taken = ", ".join(sorted({name for each in inside for name in names_in(each.text)} - {*made}))
            later = {*self.results, *(name for each in self.statements[stop:] for name in names_in(each.text))}
            given = ", ".join(name for name in made if name in later)
            lines[start:stop] = [
                f"def block({taken}):",
                *(f"    {line}" for line in [*lines[start:stop], f"return [{given}]"]),
                f"[{given}] = checkpoint(block, {taken}, use_reentrant=False)",
            ]
        lines.append(f"return ({''.join(f'{name}, ' for name in self.results)})")
        return "\n    ".join([f"def program({', '.join(self.parameters)}):", *lines])

    def function(self, *, plain=False, draw=None):
        namespace = {"torch": torch, "F": F, "checkpoint": checkpoint, "draw": draw, "__name__": __name__}
        exec(self.source(plain=plain), namespace)
        return namespace["program"]

    def script(self, backend):
        """Source that makes the same calls in eager and through fusion, and prints what they return."""
        data = "torch.randint(-3, 4, {}).to" if self.is_whole else "torch.randn({}).to"
        device = "cuda" if backend == "cuda" else "cpu"
        options = {"backend": backend, "strict": True, "cuda_graphs": self.cuda_graphs}
        call = "run(*given)" if self.reentrant is None else f"checkpoint(run, *given, use_reentrant={self.reentrant})"
        leaves = ", ".join(f"{data.format(shape)}({device!r}, {self.dtype})" for shape in self.memories)
        backward = "torch.autograd.backward([x.sum() for x in [*results, *memory] if x.requires_grad])"
        return _SCRIPT.format(
            self=self,
            source=self.source(),
            options=options,
            call=call,
            leaves=leaves,
            arguments=", ".join(self.arguments),
            backward=backward if self.trains else "",
        )

    def without(self, position):
        """The program less one statement, whose users take its first operand instead."""
        gone, rest = self.statements[position], self.statements[:position] + self.statements[position + 1 :]

        def renamed(text):
            return re.sub(rf"\b{gone.name}\b", names_in(gone.text)[0], text) if text and gone.name else text

        start, stop = (end - (position < end) for end in (self.checkpointed.start, self.checkpointed.stop))
        rest = tuple(replace(each, text=renamed(each.text), plain=renamed(each.plain)) for each in rest)
        return replace(self, statements=rest, checkpointed=range(start, stop))


_SCRIPT = """\
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusion

{source}

ours = torch.compile(program, backend="fusion", dynamic={self.dynamic}, options={options})
for call in {self.calls}:
    globals().update(call)
    for run in (program, ours):
        torch.manual_seed({self.seed})
        leaves = [x.requires_grad_({self.trains}) for x in [{leaves}]]
        memory = [x.clone() for x in leaves]
        given = [{arguments}]
        with torch._functorch.config.patch(activation_memory_budget={self.memory_budget}):
            results = {call}
        {backward}
        print(results, memory, [x.grad for x in leaves])
"""


def names_in(text):
    return re.findall(r"\b(?:x|v|holds)\d+\b", text)


@dataclass
class Outcome:
    results: list
    memory: list
    """The tensors that the arguments are views of, after the call."""
    gradients: list = field(default_factory=list)


def make_arguments(program, call, device="cpu", dtype=None):
    """The leaves, the memory that is computed from them and so may be written, and the arguments that view it."""
    generator = torch.Generator().manual_seed(program.seed)

    def leaf(shape):
        x = torch.randint(-3, 4, shape, generator=generator) if program.is_whole else None
        x = torch.randn(shape, generator=generator) if x is None else x
        return x.to(program.dtype).to(device, dtype).requires_grad_(program.trains)

    leaves = [leaf(eval(shape, {**call})) for shape in program.memories]
    memory = [x.clone() for x in leaves]
    return leaves, memory, [eval(each, {**call, "memory": memory}) for each in program.arguments]


def run(program, function, call, device="cpu", dtype=None, *, before_backward=lambda: None):
    """Calls a form of the program, and takes the gradient of a weighted sum of all that it returned or wrote."""
    leaves, memory, arguments = make_arguments(program, call, device, dtype)
    torch.manual_seed(program.seed)
    if program.reentrant is None:
        outcome = Outcome(list(function(*arguments)), memory)
    else:
        outcome = Outcome(list(checkpoint(function, *arguments, use_reentrant=program.reentrant)), memory)
    before_backward()
    if program.trains:
        ends = {place: x for place, x in enumerate((*outcome.results, *memory)) if x.requires_grad}
        torch.autograd.backward([*ends.values()], [_weights(x, place) for place, x in ends.items()])
        outcome.gradients = [x.grad for x in leaves]
    return outcome


def _weights(x, seed):
    return torch.randint(1, 5, x.shape, generator=torch.Generator().manual_seed(seed)).to(x)


def is_valid(program, calls):
    """Whether eager runs it, and no value is so large that it would hide the errors of the others."""
    try:
        outcomes = [run(program, program.function(), call) for call in calls]
    except (IndexError, RuntimeError, ValueError):
        return False
    return all((x.double().abs() < 1e4).all() for each in outcomes for x in (*each.results, *each.memory))


def draw_program(seed, *, attends=False):
    """With `attends`, the program is in BF16, and has attention among its statements."""
    draw = random.Random(seed)
    while True:
        is_large = draw.random() < 0.03 and not attends
        settings = _draw_settings(draw, seed, is_large)
        settings = replace(settings, dtype=torch.bfloat16, is_whole=False) if attends else settings
        program = _Drawing(draw, settings, is_large).finished(attends=attends)
        if len(program.statements) > 1 and (not attends or forms.HEAD_DIM in program.source()):
            return program


def _draw_settings(draw, seed, is_large):
    dims = "nm" if is_large else draw.choice(["nm", "nm", "nm", "knm", "n"])
    count = draw.randint(1, 3)
    sources = [draw.randrange(number + 1) if draw.random() < 0.4 else number for number in range(count)]
    views = {source: _draw_memory(draw, dims, is_large) for source in dict.fromkeys(sources)}
    sizes = {name: draw.choice(SIZES[:5] if name == "k" else SIZES) for name in "nmk"}
    calls = [{**(LARGE if is_large else sizes), "shift": draw.randint(0, MARGIN)}]
    resizes = not is_large and draw.random() < 0.3
    for _ in range(0 if is_large else 2 if resizes else 1):
        changed = {name: draw.choice((1, *SIZES[:8])) for name in "nmk" if resizes and draw.random() < 0.6}
        calls.append({**calls[-1], **changed, "shift": draw.randint(0, MARGIN)})
    return Program(
        seed,
        memories=tuple(shape for shape, _ in views.values()),
        arguments=tuple(f"memory[{[*views].index(source)}]{views[source][1]()}" for source in sources),
        calls=tuple(calls),
        dtype=torch.bfloat16 if not is_large and draw.random() < 0.12 else torch.float32,
        is_whole=draw.random() < 0.25,
        trains=draw.random() < 0.5,
        dynamic=draw.choice([True, None]) if resizes else None,
    )


def _draw_memory(draw, dims, is_large):
    """The shape of a memory, and a function that draws the text of a view of it that has the given dims."""
    layout = "dense" if is_large else draw.choice(["dense", "dense", "gaps", "steps", "transposed"])
    stored = dims[::-1] if layout == "transposed" else dims
    step = {name: 2 if layout == "steps" and name == stored[-1] else 1 for name in stored}
    padded = stored if layout in ("gaps", "steps") else stored[0]
    length = {name: name if step[name] == 1 else f"2 * {name}" for name in stored}

    def view():
        starts = {name: draw.choice(["shift", "shift", "0", "1", str(MARGIN)]) for name in padded}
        cuts = [f"{at} : {at} + {length[name]}{' : 2' * (step[name] > 1)}" for name, at in starts.items()]
        turn = f".permute{tuple(reversed(range(len(dims))))}" if layout == "transposed" else ""
        return f"[{', '.join(cuts)}]{turn}{draw.choice(['', '', '', '', '[-1]', '[..., :1]']) * (not is_large)}"

    extents = [f"{length[name]} + {MARGIN}" if name in padded else name for name in stored]
    return f"({', '.join(extents)},)", view


class _Drawing:
    """Adds statements to a program one by one, and tries each in eager, at the sizes of all its calls."""

    def __init__(self, draw, program, is_large):
        self.draw, self.program, self.is_large = draw, program, is_large
        self.calls = [{**program.calls[0], "n": 7, "m": 5}] if is_large else program.calls
        self.theme = draw.choice(["writes", "writes", "extremes", "extremes", "draws"])
        jumps = [] if program.dtype is torch.bfloat16 or is_large else forms.JUMPS
        self.families = [forms.VIEWS, forms.SMOOTH, forms.SMOOTH, forms.ROWS + forms.INDEXING]
        self.families += {
            "writes": [forms.VIEWS, forms.WRITES, forms.WRITES, forms.WRITES, forms.KINKS + jumps],
            "extremes": [forms.KINKS, forms.KINKS, jumps + forms.IDENTITIES, jumps + forms.IDENTITIES],
            "draws": [[*forms.DRAWS], [*forms.DRAWS], forms.KINKS],
        }[self.theme]

    def finished(self, *, attends):
        draw = self.draw
        plan = [forms.LOOKUPS, forms.ROWS] * self.is_large
        plan += [draw.choice(self.families) for _ in range(draw.randint(0, 2) if self.is_large else draw.randint(3, 8))]
        if attends:
            plan[1:] = [forms.ATTENTION, plan[1], forms.ATTENTION, plan[2]]
        for family in plan:
            any(self.try_to_add(draw.choice(family)) for _ in range(6))
        names = [*self.program.parameters, *(each.name for each in self.program.statements if each.name)]
        self.try_to_set(also_returned=tuple(name for name in names if draw.random() < 0.2))
        if self.theme != "writes":
            self.try_to_set(cuda_graphs=draw.random() < 0.3)
        if self.theme != "writes" and self.program.trains:
            start, stop = sorted(draw.randint(0, len(self.program.statements)) for _ in range(2))
            choices = [{}, {"checkpointed": range(start, stop + 1)}, {"reentrant": draw.random() < 0.5}]
            self.try_to_set(**draw.choice([*choices, {"memory_budget": draw.choice([0.0, 0.3, 0.7])}]))
        return self.program

    def try_to_set(self, **settings):
        if accepted := is_valid(changed := replace(self.program, **settings), self.calls):
            self.program = changed
        return accepted

    def try_to_add(self, form):
        if self.is_large and ("None]" in form or "@" in form):  # These relate each row to every other.
            return False
        draw, values = self.draw, self.values(self.program)
        floats = [name for name, tensors in values.items() if tensors[0].is_floating_point()]
        a = floats[-1] if self.is_large or draw.random() < 0.5 else draw.choice(floats)
        fitting = [name for name in floats if all(map(_broadcasts_to, values[name], values[a]))]
        b, c = draw.choice(fitting), draw.choice(fitting)
        if form in forms.WRITES:
            if any(map(_overlaps_itself, values[a])):
                return False
            # Eager leaves the result open if an op reads what it writes.
            shares = any(x.untyped_storage() is y.untyped_storage() for x, y in zip(values[a], values[b]))
            b += ".clone()" * shares
        rank = max(values[a][0].dim(), 1)
        fields = {"a": a, "b": b, "c": c, "d": draw.randrange(rank), "e": draw.randrange(rank)}
        fields |= {"i": draw.randint(0, 2), "k": draw.choice([-2, 2, 3]), "p": draw.choice([0.1, 0.5])}
        stem = "holds" if form in forms.IDENTITIES else "v"
        plain = "torch.tensor(True)" if form in forms.IDENTITIES else forms.DRAWS.get(form, "").format(**fields)
        name = None if form in forms.WRITES else f"{stem}{len(self.program.statements)}"
        added = (*self.program.statements, Statement(name, form.format(**fields), plain or None, form in forms.KINKS))
        limit = 80 if self.is_large else 100_000
        with contextlib.suppress(IndexError, RuntimeError, ValueError):
            if all(x.numel() <= limit for x in self.values(replace(self.program, statements=added)).get(name, ())):
                return self.try_to_set(statements=added)
        return False

    def values(self, program):
        """For each name, its tensor in each call."""
        names = [*program.parameters, *(each.name for each in program.statements if each.name)]
        everything = replace(program, also_returned=tuple(names), trains=False)
        return dict(zip(names, zip(*(run(everything, everything.function(), call).results for call in self.calls))))


def _broadcasts_to(x, target):
    return x.dim() <= target.dim() and all(size in (1, other) for size, other in zip(x.shape[::-1], target.shape[::-1]))


def _overlaps_itself(x):
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, x.stride()))
    return len(torch.arange(span).as_strided(x.shape, x.stride()).unique()) < x.numel()
