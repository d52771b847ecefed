import sys

from mcp_trio import connect
from tests.processes import ROOT, listening


async def test_the_job_queue_shares_state_and_finishes_its_work_at_shutdown():
    example = ROOT / "docs/examples/job_queue.py"
    with listening(sys.executable, example, "http://127.0.0.1:0/mcp") as process:
        async with connect(process.url) as client, client.listen(resources=["jobs://0"]) as events:
            uri = (await client.call_tool("submit", {"seconds": 0})).content[0].text
            assert (await anext(events)).uri == uri
            assert (await client.read_resource(uri)).contents[0].text == "done"
            await client.call_tool("submit", {"seconds": 0.3})
            process.terminate()
            assert [event async for event in events] == []
        assert process.wait(20) == 0
        assert "finished job 1" in process.read_log()
