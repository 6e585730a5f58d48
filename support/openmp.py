"""Make PyTorch's idle threads sleep. Import this before torch, which reads the setting once.

By default they spin. If another program uses a core, the spinning thread then delays the thread
that it waits for, and a training step takes several times as long.
"""

import os

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
