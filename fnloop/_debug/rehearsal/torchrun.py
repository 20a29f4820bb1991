"""torchrun on a free port of this machine, with a store that listens on loopback alone."""

import os
import socket
import sys


def main() -> None:
    import torch
    from torch.distributed import run

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # In early versions of torch, only the store without libuv takes a listening socket.
    libuv = torch.__version__ >= "2.13"
    os.environ["USE_LIBUV"] = str(int(libuv))
    descriptor = listener.detach()
    # torchrun finds this server already there, and shares it.
    server = torch.distributed.TCPStore(  # type: ignore[attr-defined]  # torch does not list it
        host, port, is_master=True, multi_tenant=True, master_listen_fd=descriptor, use_libuv=libuv
    )
    run.main([f"--master-addr={host}", f"--master-port={server.port}", *sys.argv[1:]])


if __name__ == "__main__":
    main()
