"""torchrun, with its store listening on loopback alone rather than on every interface."""

import os
import socket
import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # torchrun finds this server already there, and shares it.
    server = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
