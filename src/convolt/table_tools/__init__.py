"""The commands that edit a table: imputation and oversampling."""
