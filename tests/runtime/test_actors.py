"""The router and the devices, driven by messages alone."""

import pytest

import repertory as rp
from repertory import errors
from repertory.actors import messages
from repertory.actors.device import DeviceActor
from repertory.actors.invocation import Invocation
from repertory.actors.router import Router
from repertory.mailbox.call import Call
from repertory.mailbox.loop import current_loop
from tests import probes
from tests.probes import CPU, FLOAT, X


@pytest.fixture
async def router():
    router = Router(current_loop(), probes.library())
    for name in CPU[:3]:
        router.add_endpoint(DeviceActor(router.loop, name, router))
    yield router
    for name in CPU[:3]:
        await router.endpoint(name).close(5)


async def instantiate(actor, name, attrs=None, target=""):
    reply = Call(actor.loop)
    options = rp.InstantiateOptions(target=target)
    actor.tell(messages.Instantiate(rp.FunctionRef(name, attrs), options, reply))
    return await reply


async def run(actor, handle, *args):
    reply = Invocation(actor.loop)
    actor.tell(messages.Run(handle, args, reply))
    return await reply


async def test_devices_are_found_by_any_spelling(router):
    spellings = (CPU[0], CPU[0].replace("device:CPU", "cpu"), "/device:CPU:0", "CPU:0")
    assert {router.endpoint(name) for name in spellings} == {router.endpoint("")}
    assert 0 != router.endpoint("CPU:0").incarnation != router.endpoint("CPU:1").incarnation
    for lookup in (router, Router(current_loop(), rp.FunctionLibrary())):
        for name in ("abc", "/cpu:3"):
            with pytest.raises(errors.InvalidArgumentError):
                lookup.endpoint(name)


async def test_a_handle_works_from_any_device(router):
    first, second, third = map(router.endpoint, CPU[:3])
    handle = await instantiate(first, "FindDevice", target="/device:CPU:1")
    for actor in (second, third, router, second):
        assert (await run(actor, handle))[0] == CPU[1].encode()
    assert [router.local_handle(handle, name) for name in CPU[:3]] == [None, 0, None]
    third.tell(messages.Release(handle))
    assert not second.items
    with pytest.raises(errors.NotFoundError, match="Handle: 0 not found"):
        await run(second, handle)


async def test_an_empty_target_means_the_device_that_is_asked(router):
    handles = [await instantiate(router.endpoint(name), "FindDevice") for name in CPU[:3]]
    assert [(handle.id, handle.device) for handle in handles] == list(enumerate(CPU[:3]))
    assert [(await run(router, handle))[0].item().decode() for handle in handles] == CPU[:3]


async def test_local_handles_count_up_and_are_never_reused(router):
    for expected in range(3):
        handle = await instantiate(router, "XTimesTwo", FLOAT)
        assert router.local_handle(handle, CPU[0]) == expected
        router.tell(messages.Release(handle))


async def test_items_are_lazy_and_a_run_outlives_its_release(router):
    handle = await instantiate(router, "XTimesFour", FLOAT)
    (item,) = router.endpoint(CPU[0]).items.values()
    assert item.built is None
    reply = Invocation(router.loop)
    router.tell(messages.Run(handle, [X], reply))
    router.tell(messages.Release(handle))
    assert (await reply)[0].tolist() == [4, 8, 12, 16]
    assert not router.endpoint(CPU[0]).items


async def test_a_device_works_alone():
    loop = current_loop()
    device, created, reply = DeviceActor(loop, CPU[0], router=None), Call(loop), Invocation(loop)
    function = rp.FunctionRef("XTimesTwo", FLOAT)
    device.tell(messages.CreateItem(5, function, probes.library(), "", "", created))
    assert await created == (X.dtype,)
    device.tell(messages.RunItem(5, [X], reply))
    assert (await reply)[0].tolist() == [2, 4, 6, 8]
    device.tell(messages.RunItem(6, [X], unknown := Invocation(loop)))
    assert isinstance(unknown.exception(), errors.NotFoundError)
    await device.close(5)
