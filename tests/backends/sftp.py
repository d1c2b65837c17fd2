"""An SFTP server on loopback, on paramiko. It serves this machine's files, to whoever knows its password."""

import contextlib
import functools
import os
import secrets
import socket
import threading

import paramiko
from paramiko import SFTPAttributes, SFTPServer


def _answer(action):
    """Turn an error, and the None of a call that succeeds, into the protocol's status."""

    @functools.wraps(action)
    def method(_, *args):
        try:
            result = action(*args)
        except OSError as error:
            return SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return method


def _open(path, flags, _):
    handle = paramiko.SFTPHandle(flags)
    handle.readfile = handle.writefile = os.fdopen(
        os.open(path, flags), "wb" if flags & os.O_WRONLY else "rb", 0
    )
    return handle


class _Files(paramiko.SFTPServerInterface):
    open = _answer(_open)
    stat = _answer(lambda path: SFTPAttributes.from_stat(os.stat(path)))
    list_folder = _answer(
        lambda path: [SFTPAttributes.from_stat(entry.stat(), entry.name) for entry in os.scandir(path)]
    )
    mkdir = _answer(lambda path, _: os.mkdir(path))
    remove, rmdir, posix_rename = map(_answer, (os.remove, os.rmdir, os.replace))


class _Login(paramiko.ServerInterface):
    def __init__(self):
        self.password = secrets.token_hex()

    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == self.password else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


@contextlib.contextmanager
def sftp_server():
    """Gives the server's URL, and `storage_options` that keep the client from the user's own keys."""
    key, login = paramiko.ECDSAKey.generate(), _Login()

    def accept():
        with contextlib.suppress(OSError), contextlib.ExitStack() as connections:
            while True:
                connection = listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transport = connections.enter_context(paramiko.Transport(connection))
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", SFTPServer, _Files)
                transport.start_server(threading.Event(), login)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=accept, daemon=True)).start()
        try:
            options = {"password": login.password, "allow_agent": False, "look_for_keys": False}
            yield f"sftp://me@127.0.0.1:{listener.getsockname()[1]}", options
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
