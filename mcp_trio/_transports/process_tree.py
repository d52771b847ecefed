"""A child and its descendants as one thing to end: a process group, or on Windows a job."""

import os
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

if sys.platform == "win32":
    import ctypes
    import subprocess
    from ctypes import wintypes

    _CREATE_SUSPENDED = 0x4
    _PROCESS_ALL_ACCESS = 0x1FFFFF
    _KILL_ON_JOB_CLOSE = 0x2000
    _BASIC_ACCOUNTING, _EXTENDED_LIMITS = 1, 9

    class _ExtendedLimits(ctypes.Structure):
        _fields_ = (
            ("times", ctypes.c_int64 * 2),
            ("flags", wintypes.DWORD),
            ("working_set", ctypes.c_size_t * 2),
            ("processes", wintypes.DWORD),
            ("affinity", ctypes.c_size_t),
            ("scheduling", wintypes.DWORD * 2),
            ("io", ctypes.c_uint64 * 6),
            ("memory", ctypes.c_size_t * 4),
        )

    class _Accounting(ctypes.Structure):
        _fields_ = (
            ("times", ctypes.c_int64 * 4),
            ("page_faults", wintypes.DWORD),
            ("total", wintypes.DWORD),
            ("active", wintypes.DWORD),
            ("terminated", wintypes.DWORD),
        )

    def _checked(result: int) -> int:
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    class ProcessTree:
        """A job, which also ends if we die. The child waits to be in it before it runs."""

        START_OPTIONS: ClassVar[dict[str, Any]] = {
            "creationflags": _CREATE_SUSPENDED | subprocess.CREATE_NO_WINDOW
        }

        def __init__(self, pid: int) -> None:
            kernel = self._kernel = ctypes.WinDLL("kernel32", use_last_error=True)
            kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = wintypes.HANDLE
            self._job = wintypes.HANDLE(_checked(kernel.CreateJobObjectW(None, None)))
            process = wintypes.HANDLE(kernel.OpenProcess(_PROCESS_ALL_ACCESS, False, pid))
            try:
                limits = _ExtendedLimits(flags=_KILL_ON_JOB_CLOSE)
                setting = (_EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
                _checked(kernel.SetInformationJobObject(self._job, *setting))
                _checked(kernel.AssignProcessToJobObject(self._job, process))
                ctypes.WinDLL("ntdll").NtResumeProcess(process)
            except OSError:
                self.close()
                raise
            finally:
                kernel.CloseHandle(process)

        def find_descendants(self) -> None:
            """Nothing can leave a job."""

        def is_alive(self) -> bool:
            counts = _Accounting()
            query = (_BASIC_ACCOUNTING, ctypes.byref(counts), ctypes.sizeof(counts), None)
            self._kernel.QueryInformationJobObject(self._job, *query)
            return bool(counts.active)

        def kill(self) -> None:
            self._kernel.TerminateJobObject(self._job, 1)

        terminate = kill  # Windows has no gentler way that every program obeys

        def close(self) -> None:
            self._kernel.CloseHandle(self._job)

else:

    class _Entry(NamedTuple):
        pid: int
        parent: int
        group: int
        session: int

    def _running_processes() -> Iterator[_Entry]:
        """Linux's table of processes, without the zombies."""
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            except OSError:
                continue
            if fields and fields[0] != b"Z":
                yield _Entry(int(pid), *map(int, fields[1:4]))

    class ProcessTree:
        """The child's process group, and on Linux those that its descendants have made."""

        START_OPTIONS: ClassVar[dict[str, Any]] = {"start_new_session": True}

        def __init__(self, pid: int) -> None:
            self._sessions = {pid}
            self._groups = {pid}
            self._has_table = sys.platform == "linux" and os.path.exists("/proc/self/stat")

        def find_descendants(self) -> None:
            """Note the groups in the child's session, and in those that its descendants began.

            Only its parent shows that a session is ours, so that must still be running.
            """
            if not (self._has_table and self._sessions):
                return
            table = list(_running_processes())
            children = defaultdict(list)
            for entry in table:
                children[entry.parent].append(entry)
            pending = [entry for entry in table if entry.session in self._sessions]
            self._sessions = set()  # the number of an empty one may be given to another
            while pending:
                entry = pending.pop()
                self._sessions.add(entry.session)
                self._groups.add(entry.group)
                pending += children.pop(entry.pid, ())

        def is_alive(self) -> bool:
            self._signal(0)
            if self._groups and self._has_table:  # in a container, orphans may stay as zombies
                return any(entry.group in self._groups for entry in _running_processes())
            return bool(self._groups)

        def terminate(self) -> None:
            self._signal(signal.SIGTERM)

        def kill(self) -> None:
            self._signal(signal.SIGKILL)

        def close(self) -> None:
            self._groups.clear()

        def _signal(self, number: int) -> None:
            for group in list(self._groups):
                try:
                    os.killpg(group, number)
                except (ProcessLookupError, PermissionError):  # macOS says the latter of zombies
                    self._groups.remove(group)  # its number may be given to another
