"""A Trio application that serves MCP beside its own workers, and shuts down in order.

Run it as `python job_queue.py http://127.0.0.1:3000/mcp`. On Ctrl-C or SIGTERM it stops taking
jobs, finishes those that it has accepted, and exits.
"""

import signal
import sys
from dataclasses import dataclass

import trio

from mcp_trio import ResourceNotFound, Server, ToolError

WORKERS = 2


@dataclass
class Job:
    id: int
    seconds: float
    status: str = "pending"


def make_server(queue: trio.MemorySendChannel[Job]) -> Server:
    server = Server("jobs")
    jobs: list[Job] = []

    @server.tool
    async def submit(seconds: float) -> str:
        """Queue a job, and return the URI of its status."""
        job = Job(len(jobs), max(seconds, 0))
        try:
            queue.send_nowait(job)
        except trio.WouldBlock:
            raise ToolError("The queue is full. Try again later.") from None
        jobs.append(job)
        return f"jobs://{job.id}"

    @server.resource("jobs://{id}")
    async def status(id: int) -> str:
        """Whether a job is pending or done."""
        if not 0 <= id < len(jobs):
            raise ResourceNotFound
        return jobs[id].status

    return server


async def work(queue: trio.MemoryReceiveChannel[Job], server: Server) -> None:
    async for job in queue:
        await trio.sleep(job.seconds)
        job.status = "done"
        server.notify_resource_updated(f"jobs://{job.id}")
        print(f"finished job {job.id}", file=sys.stderr)


async def main(address: str) -> None:
    submitted, waiting = trio.open_memory_channel[Job](100)
    server = make_server(submitted)
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as workers:
            for _ in range(WORKERS):
                workers.start_soon(work, waiting, server)
            # The queue closes only after the server has stopped, and the workers then empty it.
            async with submitted, trio.open_nursery() as serving:
                running = await serving.start(server.serve, address)
                print(f"listening on {running.urls[0]}", file=sys.stderr)
                await anext(signals)
                running.shutdown()


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
