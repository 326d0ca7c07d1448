import asyncio

from loopwright.background import DeadlineMonitor


async def wait_until_expired(monitor, *offsets):
    """Set a deadline at each of `offsets` in order, and return the seconds until the timeout."""
    get_time = asyncio.get_running_loop().time
    start_time = get_time()
    try:
        async with asyncio.timeout(None) as timeout:
            for offset in offsets:
                monitor.set_deadline(timeout, start_time + offset)
            await asyncio.Event().wait()
    except TimeoutError:
        return get_time() - start_time


async def test_each_timeout_expires_at_its_latest_deadline():
    monitor = DeadlineMonitor()
    async with asyncio.timeout(10):
        distant = asyncio.create_task(wait_until_expired(monitor, 1000))
        postponed, advanced = await asyncio.gather(
            wait_until_expired(monitor, 0.01, 0.1), wait_until_expired(monitor, 1000, 0.05)
        )
    assert postponed >= 0.099
    assert advanced >= 0.049
    assert not distant.done()
    distant.cancel()
    await monitor.close()


async def test_a_removed_deadline_does_not_expire_or_stop_later_ones():
    monitor = DeadlineMonitor()
    async with asyncio.timeout(10) as timeout:
        monitor.set_deadline(timeout, 0)
        monitor.remove_deadline(timeout)
        assert await wait_until_expired(monitor, 0.02) >= 0.019
    assert not timeout.expired()
