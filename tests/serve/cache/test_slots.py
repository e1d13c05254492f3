"""The queue for the engine's slots."""

import asyncio

from eke.serve.cache.slots import SlotQueue


def test_slots_go_out_in_the_order_of_asking_and_a_cancelled_request_takes_none():
    async def ask(queue, pick):
        task = asyncio.create_task(queue.take(pick))
        await asyncio.sleep(0)
        return task

    async def main():
        queue = SlotQueue(2)
        assert await queue.take(max) == [1]
        leaves, every, one = [await ask(queue, pick) for pick in (None, None, min)]
        assert (queue.waiting, queue.take_if_idle(0)) == (3, False)
        leaves.cancel()
        queue.give_back([1])
        assert (await every, one.done()) == ([0, 1], False)
        queue.give_back([0, 1])
        assert await one == [0]
        assert (queue.waiting, queue.take_if_idle(0), queue.take_if_idle(1)) == (0, False, True)

    asyncio.run(asyncio.wait_for(main(), 10))
