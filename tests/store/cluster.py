"""A PostgreSQL cluster of our own on loopback, for tests and benchmarks."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.servers import free_port

_NOBODY = 65534


def as_user(id):
    """A command's prefix. subprocess's own `user` makes it fork, which gRPC does not survive."""
    return ["setpriv", f"--reuid={id}", f"--regid={id}", "--clear-groups"]


def find_programs():
    """The folder of PostgreSQL's server programs, which Debian keeps off PATH, or None."""
    folders = [*os.get_exec_path(), *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    found = shutil.which("initdb", path=os.pathsep.join(folders))
    return found and Path(found).parent


class Cluster:
    def __init__(self, programs):
        self.port, self._programs = free_port(), programs
        self._names = map("store{}".format, itertools.count())
        # PostgreSQL refuses to run as root, and no other user may enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="bnserve-postgres-"))
        self._prefix = []
        if os.geteuid() == 0:
            self._prefix = as_user(_NOBODY)
            os.chown(self._folder, _NOBODY, _NOBODY)

    def __enter__(self):
        self._run("initdb", "--username=bnserve", "--auth=trust", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c max_connections=120"
        self._run("pg_ctl", "start", "--log=log", "--options", options)

    def stop(self, mode):
        """`fast` is an orderly shutdown, and `immediate` a crash."""
        self._run("pg_ctl", "stop", "--mode", mode)

    def url(self, database):
        return f"postgresql://bnserve@127.0.0.1:{self.port}/{database}"

    def create(self, options=""):
        """The URL of a new, empty database."""
        name = next(self._names)
        query(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def _run(self, program, *arguments):
        command = [*self._prefix, self._programs / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


def query(url, sql):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.description and cursor.fetchall()
