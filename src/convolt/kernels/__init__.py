"""The generated code of each operation, written in the vector DSL."""
