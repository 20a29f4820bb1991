"""torchrun, with its store listening on loopback alone rather than on every interface."""

import os
import socket
import sys

import torch
from torch.distributed import TCPStore, run

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # In early versions of torch, only the store without libuv takes a listening socket.
    os.environ["USE_LIBUV"] = "0" if torch.__version__ < "2.13" else "1"
    # torchrun finds this server already there, and shares it.
    server = TCPStore(
        host,
        port,
        is_master=True,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=os.environ["USE_LIBUV"] == "1",
    )
    run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
