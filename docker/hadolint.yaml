ignored:
  - DL3008  # Debian drops a package's old versions, so a pinned one would soon fail to install
