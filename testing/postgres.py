"""PostgreSQL clusters and poolers of our own on loopback, for tests and benchmarks."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

from testing.servers import free_port, wait_until

_NOBODY = 65534
_NAMES = map("store{}".format, itertools.count())


def as_user(id):
    """Return the prefix that runs a command as the user `id`.

    subprocess's own `user` makes it fork, which gRPC does not survive.
    """
    return ["setpriv", f"--reuid={id}", f"--regid={id}", "--clear-groups"]


def find_programs():
    """Return the folder of PostgreSQL's server programs, which Debian keeps off PATH, or None."""
    folders = [*os.get_exec_path(), *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    found = shutil.which("initdb", path=os.pathsep.join(folders))
    return found and Path(found).resolve().parent


def unprivileged_folder():
    """Return a new folder, and the prefix of a command that may write there.

    PostgreSQL and PgBouncer refuse to run as root, and no other user may enter pytest's folders.
    """
    folder = Path(tempfile.mkdtemp(prefix="bnserve-postgres-"))
    if os.geteuid():
        return folder, []
    os.chown(folder, _NOBODY, _NOBODY)
    return folder, as_user(_NOBODY)


class Cluster:
    """Runs a new PostgreSQL primary, or a standby that follows the cluster `primary`."""

    def __init__(self, programs, primary=None):
        self.port, self._programs, self._primary = free_port(), programs, primary
        self._folder, self._prefix = unprivileged_folder()

    def __enter__(self):
        if self._primary:
            source = f"--dbname={self._primary.url('postgres')}"
            self._run("pg_basebackup", source, "--write-recovery-conf", "-cfast", "--no-sync")
        else:
            self._run("initdb", "-Ubnserve", "--auth=trust", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        if (self._folder / "data/postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c max_connections=120"
        self._run("pg_ctl", "start", "--log=log", "--options", options)

    def standby(self):
        return Cluster(self._programs, primary=self)

    def promote(self):
        self._run("pg_ctl", "promote")

    def configure(self, setting, value):
        query(self.url("postgres"), f"ALTER SYSTEM SET {setting} = '{value}'")
        self._run("pg_ctl", "reload")
        wait_until(lambda: query(self.url("postgres"), f"SHOW {setting}") == [(value,)])

    @contextlib.contextmanager
    def frozen(self):
        """Stop every process with SIGSTOP. Their sockets stay open, and even accept."""
        first = int((self._folder / "data/postmaster.pid").read_text().split()[0])
        os.kill(first, signal.SIGSTOP)
        children = [*map(int, Path(f"/proc/{first}/task/{first}/children").read_text().split())]
        try:
            for pid in children:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in (*children, first):
                os.kill(pid, signal.SIGCONT)

    def stop(self, mode):
        """Stop the cluster. The mode `fast` is an orderly shutdown, and `immediate` a crash."""
        self._run("pg_ctl", "stop", "--mode", mode)

    def url(self, database):
        return f"postgresql://bnserve@127.0.0.1:{self.port}/{database}"

    def create(self, options=""):
        """Create an empty database, and return its URL."""
        name = next(_NAMES)
        query(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def _run(self, program, *arguments):
        command = [*self._prefix, self._programs / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def pgbouncer(program, cluster):
    """Run PgBouncer in transaction mode, with backends taken in turn, and give its port."""
    (folder, prefix), port = unprivileged_folder(), free_port()
    (folder / "users").write_text('"bnserve" ""\n')
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={cluster.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = trust\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
    )

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*prefix, program, "--quiet", "pgbouncer.ini"], cwd=folder) as process:
        try:
            wait_until(is_listening)
            yield port
        finally:
            process.kill()
            shutil.rmtree(folder)


def query(url, sql):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.description and cursor.fetchall()
