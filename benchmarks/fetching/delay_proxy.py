"""Passes connections on to another port of loopback, and holds each request back: `PORT TO_PORT SECONDS`."""

import contextlib
import os
import socket
import sys
import threading
import time

_CHUNK_BYTES = 1 << 20


def pass_requests(client, server, delay):
    """It is meant for requests without a body, which come in one piece."""
    with contextlib.suppress(OSError):
        while data := client.recv(_CHUNK_BYTES):
            time.sleep(delay)
            server.sendall(data)
        server.shutdown(socket.SHUT_WR)


def pass_answers(server, client):
    """Through a pipe, inside the kernel, so that the proxy takes little of the processor from the contestants."""
    reading, writing = os.pipe()
    with server, client, open(reading, "rb"), open(writing, "wb"), contextlib.suppress(OSError):
        while size := os.splice(server.fileno(), writing, _CHUNK_BYTES):
            while size:
                size -= os.splice(reading, client.fileno(), size)
        client.shutdown(socket.SHUT_RDWR)


def serve(port, to_port, delay):
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            client, _ = listener.accept()
            server = socket.create_connection(("127.0.0.1", to_port))
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pass_requests, args=(client, server, delay), daemon=True).start()
            threading.Thread(target=pass_answers, args=(server, client), daemon=True).start()


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
