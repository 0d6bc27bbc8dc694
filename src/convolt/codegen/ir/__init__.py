"""The vector DSL: values, pointers and control flow, emitted as LLVM IR."""
