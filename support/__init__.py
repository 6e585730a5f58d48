"""Infrastructure: flags, run directories, checkpoints, tables, devices, optimizers and jobs."""
