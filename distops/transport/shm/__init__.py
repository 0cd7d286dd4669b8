"""The ranks of one host, over shared memory. The protocol is in csrc/shm."""
