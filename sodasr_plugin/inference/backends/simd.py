"""Writing SIMD kernels in Python. Arithmetic on a `Value` emits LLVM IR, which llvmlite compiles for this CPU.

Integers are 64-bit, and addresses are integers in bytes. LLVM maps a vector of any width onto the CPU's registers.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from llvmlite import binding, ir

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class Value:
    """An integer, a float, or a vector of floats."""

    def __init__(self, builder: Any, instruction: Any) -> None:
        self.builder = builder
        self.instruction = instruction

    def convert_operand(self, operand: Value | float) -> Any:
        """Return `operand` with this value's type. A scalar is broadcast."""
        own_type = self.instruction.type
        if not isinstance(operand, Value):
            return own_type(operand if own_type == _INT64 else float(operand))
        if operand.instruction.type == own_type:
            return operand.instruction
        vector = self.builder.insert_element(own_type(ir.Undefined), operand.instruction, _INT32(0))
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, own_type.count)(None))

    def _apply_operator(self, name: str, operand: Value | float) -> Value:
        is_integer = self.instruction.type == _INT64
        emit = getattr(self.builder, name if is_integer else f"f{name}")
        flags = () if is_integer else ("contract",)  # A product and a sum may fuse.
        return Value(self.builder, emit(self.instruction, self.convert_operand(operand), flags=flags))

    def __add__(self, operand: Value | float) -> Value:
        return self._apply_operator("add", operand)

    def __sub__(self, operand: Value | float) -> Value:
        return self._apply_operator("sub", operand)

    def __mul__(self, operand: Value | float) -> Value:
        return self._apply_operator("mul", operand)

    def __floordiv__(self, divisor: int) -> Value:
        """For non-negative integers."""
        return self._apply_operator("udiv", divisor)

    def _compare_with(self, relation: str, operand: Value | float) -> Value:
        compare = self.builder.icmp_signed if self.instruction.type == _INT64 else self.builder.fcmp_ordered
        return Value(self.builder, compare(relation, self.instruction, self.convert_operand(operand)))

    def __lt__(self, operand: Value | float) -> Value:
        return self._compare_with("<", operand)

    def __gt__(self, operand: Value | float) -> Value:
        return self._compare_with(">", operand)


class KernelBuilder:
    """Memory access and control flow."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def _load_value(self, address: Value, value_type: Any) -> Value:
        pointer = self._builder.inttoptr(address.instruction, value_type.as_pointer())
        return Value(self._builder, self._builder.load(pointer, align=4))

    def load_integer(self, address: Value) -> Value:
        return self._load_value(address, _INT64)

    def load_float(self, address: Value) -> Value:
        return self._load_value(address, _FLOAT)

    def load_vector(self, address: Value, width: int) -> Value:
        return self._load_value(address, ir.VectorType(_FLOAT, width))

    def store_value(self, address: Value, value: Value) -> None:
        pointer = self._builder.inttoptr(address.instruction, value.instruction.type.as_pointer())
        self._builder.store(value.instruction, pointer, align=4)

    def prefetch_line(self, address: Value) -> None:
        """Start loading the cache line at `address`, which may be invalid."""
        pointer = self._builder.inttoptr(address.instruction, ir.IntType(8).as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        prefetch = self._builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        self._builder.call(prefetch, [pointer, _INT32(0), _INT32(2), _INT32(1)])

    def select_value(self, condition: Value, if_true: Value, if_false: Value | float) -> Value:
        operands = (condition.instruction, if_true.instruction, if_true.convert_operand(if_false))
        return Value(self._builder, self._builder.select(*operands))

    def enter_if(self, condition: Value) -> AbstractContextManager:
        return self._builder.if_then(condition.instruction)

    def iterate_range(
        self, stop: Value | int, step: Value | int = 1, state: list[Value] | None = None
    ) -> Iterator[Value]:
        """Emit a loop that runs at least once, by yielding its index once.

        The items of `state` are carried between iterations; the body replaces them in that list.
        """
        builder, state = self._builder, state or []
        entry_block, body_block = builder.block, builder.append_basic_block()
        builder.branch(body_block)
        builder.position_at_end(body_block)
        initial = [Value(builder, _INT64(0)), *state]
        index, *state[:] = phis = [Value(builder, builder.phi(value.instruction.type)) for value in initial]
        yield index
        following = index + step
        for phi, initial_value, next_value in zip(phis, initial, [following, *state], strict=True):
            phi.instruction.add_incoming(initial_value.instruction, entry_block)
            phi.instruction.add_incoming(next_value.instruction, builder.block)
        builder.cbranch((following < stop).instruction, body_block, exit_block := builder.append_basic_block())
        builder.position_at_end(exit_block)

    def iterate_shared_range(self, counter_address: Value, stop: Value, step: int) -> Iterator[Value]:
        """Emit a loop whose indices come from an atomic counter, so that threads divide the range between them."""
        builder = self._builder
        head_block, body_block, exit_block = (builder.append_basic_block() for _ in range(3))
        builder.branch(head_block)
        builder.position_at_end(head_block)
        counter = builder.inttoptr(counter_address.instruction, _INT64.as_pointer())
        index = Value(builder, builder.atomic_rmw("add", counter, _INT64(step), "monotonic"))
        builder.cbranch((index < stop).instruction, body_block, exit_block)
        builder.position_at_end(body_block)
        yield index
        builder.branch(head_block)
        builder.position_at_end(exit_block)


@cache
def get_vector_width() -> int:
    """Return the floats per register on x86. Two of ARM's registers hold the same 8."""
    return 16 if binding.get_host_cpu_features().get("avx512f") else 8


def compile_kernel(emit_body: Callable[[KernelBuilder, list[Value]], None], argument_count: int) -> Callable[..., None]:
    """Return a function of `argument_count` integers, which releases the GIL while it runs."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_INT64] * argument_count), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_body(KernelBuilder(builder), [Value(builder, argument) for argument in function.args])
    builder.ret_void()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    kernel: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * argument_count)(engine.get_function_address("kernel"))
    kernel.engine = engine  # It owns the machine code.
    return kernel
