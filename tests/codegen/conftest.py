import ctypes
import itertools

import pytest

from convolt.codegen import llvm_jit
from convolt.codegen.ir.builder import IrBuilder
from convolt.codegen.ir.values import ADDRESS, FLOAT
from convolt.codegen.target import VECTOR_ISAS, get_host_target

_symbol_counter = itertools.count()


@pytest.fixture(params=VECTOR_ISAS, ids=lambda isa: isa.name)
def run_function(request):
    """Returns a function that compiles `emit(builder, *pointers)` and calls it on `arrays`."""

    def compile_and_call(emit, *arrays):
        name, builder = f"test_function_{next(_symbol_counter)}", IrBuilder(request.param)
        with builder.define_function(name, *[ADDRESS] * len(arrays)) as addresses:
            emit(builder, *(builder.to_pointer(address, FLOAT) for address in addresses))
        llvm_jit.load_object(llvm_jit.compile_object(builder.render_module(), get_host_target()))
        signature = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(arrays))
        signature(llvm_jit.get_symbol_address(name))(*(array.ctypes.data for array in arrays))

    return compile_and_call
