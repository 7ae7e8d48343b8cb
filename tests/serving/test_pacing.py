import asyncio

from async_rlhf.serving.pacing import CALLS_AT_ONCE, Pacer


async def test_a_burst_goes_through_in_order_and_in_parts_also_past_callers_who_left():
    pacer, through, sizes = Pacer(), [], []

    async def call(number):
        if turn := pacer.hold():
            await turn
        through.append(number)

    calls = [asyncio.create_task(call(number)) for number in range(2000)]
    while len(through) < 1999:
        before = len(through)
        await asyncio.sleep(0)
        sizes.append(len(through) - before)
        calls[1000].cancel()
    assert through == [number for number in range(2000) if number != 1000] and max(sizes) == CALLS_AT_ONCE
    assert pacer.hold() is None
