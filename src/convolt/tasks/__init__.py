"""One module for each task. `base` defines the `Task` protocol, and `registry` lists the tasks."""
