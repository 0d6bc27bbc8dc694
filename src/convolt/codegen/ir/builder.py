"""Functions and control flow of the vector DSL, emitted as textual LLVM IR."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from convolt.codegen.ir.pointers import Pointer, Variable
from convolt.codegen.ir.values import ADDRESS, BIT, FLOAT, INDEX, Index, Value, format_literal
from convolt.codegen.target import VectorIsa


class IrBuilder:
    """Builds one LLVM module. Python loops unroll; `builder.range` emits a run-time loop."""

    def __init__(self, isa: VectorIsa) -> None:
        self.isa = isa
        self._globals: dict[str, str] = {}
        self._functions: list[str] = []
        self._allocas: list[str] = []
        self._body: list[str] = []
        self._name_counter = itertools.count()

    def render_module(self) -> str:
        return "\n".join([*self._globals.values(), *self._functions])

    @contextlib.contextmanager
    def define_function(self, name: str, *parameters: str) -> Iterator[list[Value]]:
        """Defines a function that returns null, which is how XLA's handlers report success."""
        values = [Value(self, f"%p{index}", each) for index, each in enumerate(parameters)]
        self._allocas, self._body = [], []
        yield values
        head = f"define ptr @{name}({', '.join(map(str, values))}) nounwind {{"
        self._functions += [head, *self._allocas, *self._body, "  ret ptr null", "}"]

    def emit_instruction(self, instruction: str) -> None:
        self._body.append(f"  {instruction}")

    def emit_value(self, instruction: str, element: str, lanes: int = 0) -> Value:
        name = f"%v{next(self._name_counter)}"
        self.emit_instruction(f"{name} = {instruction}")
        return Value(self, name, element, lanes)

    def format_call(self, function: str | Pointer, result: str, *arguments: Value | Pointer) -> str:
        """Formats a call to an address, or to an external function by name."""
        if isinstance(function, str):
            types = ", ".join(each.type for each in arguments)
            self._globals[function] = f"declare {result} @{function}({types})"
        callee = f"@{function}" if isinstance(function, str) else function.name
        return f"call {result} {callee}({', '.join(map(str, arguments))})"

    def get_function_address(self, function: str) -> Pointer:
        """Returns the address of a function that this module defines."""
        return Pointer(self, f"@{function}", ADDRESS)

    def call_intrinsic(
        self, name: str, result_like: Value | None, *arguments: Value | Pointer
    ) -> Value:
        """Calls an LLVM intrinsic that returns the type of `result_like`, or void for None."""
        prototype = result_like if result_like is not None else arguments[0]
        assert isinstance(prototype, Value)
        suffix = (f"v{prototype.lanes}" if prototype.lanes else "") + prototype.element.replace(
            FLOAT, "f32"
        )
        suffix += ".p0" * any(isinstance(each, Pointer) for each in arguments)
        if result_like is None:
            self.emit_instruction(self.format_call(f"llvm.{name}.{suffix}", "void", *arguments))
            return prototype
        instruction = self.format_call(f"llvm.{name}.{suffix}", result_like.type, *arguments)
        return self.emit_value(instruction, result_like.element, result_like.lanes)

    def make_constant(self, number: float, element: str = FLOAT, lanes: int = 0) -> Value:
        text = format_literal(number, element)
        return Value(self, f"splat ({element} {text})" if lanes else text, element, lanes)

    def make_zeros(self, lanes: int) -> Value:
        """Returns a zero vector of the same width as `Pointer.load(lanes)`."""
        return self.make_constant(0, FLOAT, 1 << (lanes - 1).bit_length())

    def make_vector(self, numbers: Sequence[float], element: str) -> Value:
        lanes = ", ".join(f"{element} {format_literal(number, element)}" for number in numbers)
        return Value(self, f"<{lanes}>", element, len(numbers))

    def to_index(self, index: Index) -> Value:
        return (
            index.cast_to(INDEX) if isinstance(index, Value) else self.make_constant(index, INDEX)
        )

    def make_table(self, numbers: Sequence[int]) -> Pointer:
        """Defines a constant table of indices for run-time lookup."""
        name = f"@table{next(self._name_counter)}"
        entries = ", ".join(f"i64 {number}" for number in numbers)
        self._globals[name] = f"{name} = private constant [{len(numbers)} x i64] [{entries}]"
        return Pointer(self, name, INDEX)

    def allocate_stack(self, element: str, count: int = 1) -> Pointer:
        name = f"%s{next(self._name_counter)}"
        self._allocas.append(f"  {name} = alloca {element}, i32 {count}")
        return Pointer(self, name, element)

    def _make_labels(self, count: int) -> list[str]:
        return [f"b{next(self._name_counter)}" for _ in range(count)]

    @contextlib.contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        if isinstance(condition, bool):
            condition = self.make_constant(condition, BIT)
        inside, after = self._make_labels(2)
        self.emit_instruction(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.emit_instruction(f"br label %{after}\n{after}:")

    @contextlib.contextmanager
    def do_while(self) -> Iterator[Variable]:
        """Emits a loop that repeats while its body sets the yielded variable to true."""
        should_repeat = Variable(self.make_constant(False, BIT))
        top, after = self._make_labels(2)
        self.emit_instruction(f"br label %{top}\n{top}:")
        yield should_repeat
        self.emit_instruction(f"br {should_repeat.value}, label %{top}, label %{after}\n{after}:")

    def range(self, start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Index]:
        """Emits a loop with a positive step, like Python's `range`."""
        if stop is None:
            start, stop = 0, start
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        counter = Variable(self.to_index(start))
        with self.when(counter.value < stop), self.do_while() as should_repeat:
            yield counter.value
            counter += step
            should_repeat.set(counter.value < stop)

    def iterate_unrolled(self, count: Index, factor: int) -> Iterator[Index]:
        """Emits a loop over `range(count)`, unrolled by `factor`."""
        main_end = count - count % factor
        for first in self.range(0, main_end, factor):
            for offset in range(factor):
                yield first + offset
        if isinstance(count, int):
            yield from range(count - count % factor, count)
        else:
            yield from self.range(main_end, count)

    def iterate_vectors(self, count: int, lanes: int | None = None) -> Iterator[tuple[Index, int]]:
        """Yields (offset, lanes) over `count` elements: full vectors, then the remainder."""
        lanes = lanes or self.isa.lanes
        main_end = count - count % lanes
        for offset in self.range(0, main_end, lanes):
            yield offset, lanes
        if count > main_end:
            yield main_end, count - main_end

    def iterate_blocks(self, count: Value, max_size: int) -> Iterator[tuple[Value, Value]]:
        """Yields the fewest balanced (start, size) blocks of at most `max_size`."""
        block_count = (count + (max_size - 1)) // max_size
        for block_index in self.range(block_count):
            start = count * block_index // block_count
            yield start, count * (block_index + 1) // block_count - start

    def iterate_set_bits(self, bits: Value) -> Iterator[Value]:
        """Emits a loop over the indices of the set bits of `bits`, lowest first."""
        remaining = Variable(bits)
        with self.when(~bits.equals(0)), self.do_while() as should_repeat:
            yield self.call_intrinsic("cttz", bits, remaining.value, self.make_constant(True, BIT))
            remaining.set(remaining.value & (remaining.value - 1))
            should_repeat.set(~remaining.value.equals(0))

    def to_pointer(self, address: Value, element: str) -> Pointer:
        return Pointer(self, address.name, element)

    def copy_elements(self, target: Pointer, source: Pointer, count: int) -> None:
        for offset, lanes in self.iterate_vectors(count):
            (target + offset).store((source + offset).load(lanes), lanes)

    def select_pointer(self, condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
        address = self.emit_value(f"select {condition}, {if_true}, {if_false}", ADDRESS)
        return self.to_pointer(address, if_true.element)

    def store_partial(self, target: Pointer, value: Value, max_lanes: Value) -> None:
        """Stores at most `max_lanes` lanes of `value`."""
        with self.when(max_lanes >= value.lanes):
            target.store(value)
        with self.when(max_lanes < value.lanes):
            spill = self.allocate_stack(value.element, value.lanes)
            spill.store(value)
            for lane in self.range(max_lanes):
                target[lane] = spill[lane]

    def fill_zeros(self, target: Pointer, count: int) -> None:
        for offset, lanes in self.iterate_vectors(count):
            (target + offset).store(self.make_zeros(lanes), lanes)
