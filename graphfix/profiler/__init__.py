"""`graphfix.check`, which also measures a step if it is given inputs."""
