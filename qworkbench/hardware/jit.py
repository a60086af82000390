"""Write a function in LLVM's language, and compile it for a processor.

LLVM's vectors may be of any width. It cuts them to fit the processor's registers, and picks the instructions.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import torch
from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from qworkbench.hardware import threads

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
Value: TypeAlias = ir.Value
TASK = 128


@dataclass(frozen=True)
class Processor:
    """`features` are LLVM's names for the instruction sets that it has."""

    name: str
    features: frozenset[str]

    @property
    def instructions(self) -> str:
        if "avx512bw" in self.features:
            return "AVX-512 VNNI" if "avx512vnni" in self.features else "AVX-512"
        return "AVX2" if "avx2" in self.features else "portable"

    @property
    def reads_float16(self) -> bool:
        return bool({"f16c", "neon"} & self.features) or binding.get_process_triple().startswith(("arm64", "aarch64"))


@cache
def this_processor() -> Processor:
    try:
        features = frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot list them on every system, and then goes by the name
        features = frozenset()
    return Processor(binding.get_host_cpu_name(), features)


class Function(ir.IRBuilder):
    """A function that returns nothing. All its arguments, addresses too, are 64-bit integers."""

    def __init__(self, arguments: int, processor: Processor) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I64] * arguments), "kernel")
        super().__init__(function.append_basic_block())
        self.arguments = function.args
        self.processor = processor

    def read(self, kind: ir.Type, address: Value, offset: int = 0) -> Value:
        return self.load(self._pointer(kind, address, offset), align=1)

    def write(self, value: Value, address: Value, offset: int = 0) -> None:
        self.store(value, self._pointer(value.type, address, offset), align=1)

    def prefetch(self, address: Value, offset: int) -> None:
        """Ask for memory that will be read soon. An address that is not ours does no harm."""
        for_reading, second_level, data = I32(0), I32(2), I32(1)
        self.builtin("prefetch.p0", ir.VoidType(), self._pointer(I8, address, offset), for_reading, second_level, data)

    def along(self, start: Value, index: Value, stride: Value | int) -> Value:
        """start + index × stride"""
        return self.add(start, self.mul(index, I64(stride) if isinstance(stride, int) else stride))

    def splat(self, value: Value, lanes: int) -> Value:
        one = self.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
        return self.shuffle_vector(one, one, filled(I32, 0, lanes))

    def pick(self, vector: Value, lanes: range) -> Value:
        return self.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))

    def gather(self, kind: ir.Type, start: Value, indices: Value, stride: int, offset: int = 0) -> Value:
        """A value for each lane, from start + index × stride + offset."""
        found = ir.VectorType(kind, indices.type.count)(None)
        for lane in map(I32, range(indices.type.count)):
            address = self.along(start, self.zext(self.extract_element(indices, lane), I64), stride)
            found = self.insert_element(found, self.read(kind, address, offset), lane)
        return found

    def builtin(self, name: str, result: ir.Type, *arguments: Value, **options: object) -> Value:
        """Call one of LLVM's intrinsics."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(f"llvm.{name}") or ir.Function(self.module, kind, f"llvm.{name}")
        return self.call(function, arguments, **options)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.builtin(f"fmuladd.v{a.type.count}f32", a.type, a, b, c)

    def variable(self, value: Value) -> Value:
        """A slot for a value that changes in a loop. The compiler keeps it in a register."""
        with self.goto_entry_block():
            slot = self.alloca(value.type)
        self.store(value, slot)
        return slot

    def room(self, size: int) -> Value:
        """The address of so many bytes on the stack."""
        with self.goto_entry_block():
            slot = self.alloca(ir.ArrayType(I8, size))
            slot.align = 64
            return self.ptrtoint(slot, I64)

    def table(self, words: list[int]) -> Value:
        """The address of these 32-bit numbers, which are compiled in."""
        kind = ir.ArrayType(I32, len(words))
        table = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("table"))
        table.initializer, table.global_constant, table.linkage = kind(words), True, "private"
        with self.goto_entry_block():
            return self.ptrtoint(table, I64)

    def least(self, a: Value, b: Value) -> Value:
        """In each lane. Where either is NaN, it is `b`."""
        return self.select((self.fcmp_ordered if a.type.element == F32 else self.icmp_signed)("<", a, b), a, b)

    @contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        index = self.variable(start)
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(self.icmp_signed("<", self.load(index), stop), body, after)
        self.position_at_end(body)
        yield self.load(index)
        self.store(self.add(self.load(index), I64(step)), index)
        self.branch(test)
        self.position_at_end(after)

    @contextmanager
    def shared_loop(self, counter: Value, stop: Value, step: int) -> Iterator[Value]:
        """A loop from 0 that threads share. Each claims a task at a time, by adding to the `counter`."""
        with self.loop(I64(0), stop, TASK):
            start = self.atomic_rmw("add", self._pointer(I64, counter, 0), I64(TASK), "monotonic")
            with self.loop(start, self.builtin("smin.i64", I64, self.add(start, I64(TASK)), stop), step) as index:
                yield index

    def _pointer(self, kind: ir.Type, address: Value, offset: int) -> Value:
        return self.inttoptr(self.add(address, I64(offset)), kind.as_pointer())


def filled(kind: ir.Type, value: float, lanes: int) -> Value:
    return ir.VectorType(kind, lanes)([value] * lanes)


class Compiled:
    """The machine code at `address` lives as long as this object does."""

    def __init__(self, function: Function) -> None:
        processor = function.processor
        function.ret_void()
        with global_compiler_lock:  # numba may be using LLVM on another thread
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            target = binding.Target.from_triple(binding.get_process_triple())
            features = ",".join(f"+{feature}" for feature in sorted(processor.features))
            self._machine = target.create_target_machine(cpu=processor.name, features=features, opt=2, jit=True)
            self._module = binding.parse_assembly(str(function.module))
            passes = binding.create_new_module_pass_manager()
            passes.add_sroa_pass()  # puts variables in registers
            passes.run(self._module, binding.create_pass_builder(self._machine, binding.PipelineTuningOptions()))
            self._engine = binding.create_mcjit_compiler(self._module, self._machine)
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("kernel")
        self.ctypes = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(function.arguments))(self.address)

    def share(self, count: int, *fields: int) -> None:
        """Run its `shared_loop` on torch's threads. Its one argument points to a counter, `count` and the fields."""
        job = (ctypes.c_int64 * (2 + len(fields)))(0, count, *fields)
        threads.run(self, ctypes.addressof(job), max(1, min(torch.get_num_threads(), count // TASK)))

    def assembly(self) -> str:
        return self._machine.emit_assembly(self._module)
