import marshal

import keras

from convolt.models.lambda_recompilation import is_native_bytecode


def test_bytecode_check_with_native_lambdas_accepts_them():
    factor = 2
    functions = [
        lambda x: x,
        lambda x, y=1: keras.ops.sum(x[..., :2], axis=-1) * factor if y else None,
        lambda x: [item + 1 for item in x if item],
        lambda x: lambda: x,
        lambda x: (yield x),
        eval(f"lambda x: ({', '.join(f'x + {index}.5' for index in range(300))})"),
    ]
    for _ in range(100):  # Execution specializes the bytecode in memory.
        functions[2]([1, 2])
    assert all(is_native_bytecode(marshal.dumps(function.__code__)) for function in functions)
