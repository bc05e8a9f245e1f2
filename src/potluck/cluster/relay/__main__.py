"""The relay's entry point. A loader starts it with one end of a socket and the cluster's address."""

import asyncio
import contextlib
import os
import queue
import socket
import sys
import threading

from potluck.cluster import messages as m
from potluck.machine.forks import Descriptor
from potluck.protocol.wire import Wire, wait


def _listen(wire: Wire, inbox: "queue.SimpleQueue[tuple[m.Request, list[Descriptor]]]") -> None:
    """Read the loader's requests, and end the process with the loader, whatever call to Ray it is in."""
    with contextlib.suppress(OSError):
        while True:
            wait([], None, [wire.socket.fileno()])
            for payload, fds in wire.receive():
                inbox.put((m.requests.decode(payload), [Descriptor(fd) for fd in fds]))
    os._exit(0)


def main(fd: int, address: str) -> None:
    os.set_inheritable(fd, False)
    wire = Wire(socket.socket(fileno=fd))
    inbox: queue.SimpleQueue[tuple[m.Request, list[Descriptor]]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(wire, inbox), daemon=True).start()

    def send(reply: m.Reply) -> None:
        wire.send(m.encode(reply))
        wire.drain(None)

    try:
        from potluck.cluster.relay import dispatcher, nodes

        own_node = nodes.connect(address)
        send(m.Connected())
        # Not `asyncio.run`, which would wait for threads that hang in Ray.
        asyncio.new_event_loop().run_until_complete(dispatcher.Dispatcher(own_node, send).run(inbox.get))
    except Exception as error:
        send(m.Failed(" ".join(str(error).split()).rstrip(".")[:500] or type(error).__name__))
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
