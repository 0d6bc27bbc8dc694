"""Compiles LLVM IR to object code and links it into the process."""

import functools

import llvmlite.binding as llvm

from convolt.codegen.target import CpuTarget, get_host_target


def _create_target_machine(target: CpuTarget) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.name, features=target.features, opt=2, jit=True
    )


_get_target_machine = functools.cache(_create_target_machine)


def _optimize_module(text: str, target: CpuTarget) -> llvm.ModuleRef:
    machine = _get_target_machine(target)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The kernels are already vectorized and unrolled, and more passes would only add compile time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def compile_object(text: str, target: CpuTarget) -> bytes:
    return bytes(_get_target_machine(target).emit_object(_optimize_module(text, target)))


def compile_assembly(text: str, target: CpuTarget) -> str:
    return str(_get_target_machine(target).emit_assembly(_optimize_module(text, target)))


@functools.cache
def _get_linker() -> llvm.ExecutionEngine:
    linker = llvm.create_mcjit_compiler(
        llvm.parse_assembly(""), _create_target_machine(get_host_target())
    )
    # XLA's threads may still execute its code when Python exits, so it is never freed.
    linker._dispose = lambda: None
    return linker


def load_object(code: bytes) -> None:
    """Links object code into this process permanently; later objects may call its symbols."""
    linker = _get_linker()
    linker.add_object_file(llvm.ObjectFileRef.from_data(code))
    linker.finalize_object()


def get_symbol_address(symbol: str) -> int:
    return int(_get_linker().get_function_address(symbol))
