"""The vector DSL and its LLVM back end, independent of any operation."""
