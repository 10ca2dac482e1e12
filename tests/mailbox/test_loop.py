import asyncio

from repertory.mailbox.loop import current_loop


def test_a_task_that_a_closing_loop_cancels_before_it_begins_can_still_be_waited_for():
    async def main():
        task = current_loop().spawn(asyncio.sleep, 1000)
        for native in asyncio.all_tasks() - {asyncio.current_task()}:
            native.cancel()
        await asyncio.wait_for(task.wait(), 10)
        assert task.finished

    asyncio.run(main())
