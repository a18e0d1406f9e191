"""A guard's options belong to its own code, although coroutines and generators take turns on one thread."""

import asyncio
import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager

import pytest
import torch
from support import counts, run_on_device
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from dispatchguard import current, guard

EXACT, LOWERED = 2**24 + 1, 2**24


def number():
    return torch.tensor([EXACT], dtype=torch.float64).to("mps").item()


def lowering():
    return guard(float64="float32")


@contextmanager
def lowering_for_the_caller():
    with lowering():
        yield


@contextmanager
def lowering_on_a_stack():
    with ExitStack() as stack:
        stack.enter_context(lowering_for_the_caller())
        yield


CONTEXTS = [lowering, lowering_for_the_caller, lowering_on_a_stack]


@pytest.fixture(autouse=True)
def leaves_nothing_behind(device):
    yield
    assert not _get_current_dispatch_mode_stack()


async def numbers():
    seen = []
    for _ in range(3):
        await asyncio.sleep(0)
        seen.append(number())
    return set(seen)


def inside(context):
    async def run():
        with context():
            return await numbers()

    return run


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("lowered", [*map(inside, CONTEXTS), "decorated"])
def test_coroutines_keep_their_own_options(lowered, order):
    async def both():
        functions = inside(guard), lowering()(numbers) if lowered == "decorated" else lowered
        return (await asyncio.gather(*(function() for function in functions[::order])))[::order]

    assert asyncio.run(both()) == [{EXACT}, {LOWERED}]


def test_a_task_inherits_the_guard_that_it_was_started_in():
    async def main():
        earlier = asyncio.create_task(numbers())
        with lowering():
            return await asyncio.gather(earlier, numbers(), inside(guard)())

    with guard():
        assert asyncio.run(main()) == [{EXACT}, {LOWERED}, {EXACT}]


@pytest.mark.parametrize("process_option", [None, "float32"])
def test_code_with_no_guard_of_its_own_gets_the_process_wide_one_or_the_defaults(hooks, process_option):
    async def refusing():
        with guard(float64="error") as active:
            await asyncio.sleep(0.01)
        return counts(active)

    async def bystander():
        return number(), current()

    async def both():
        return await asyncio.gather(refusing(), bystander())

    with ExitStack() as stack:
        outer = process_option and stack.enter_context(hooks(float64=process_option))
        assert asyncio.run(both()) == [{}, (LOWERED if outer else EXACT, outer)]


def test_one_guard_in_two_coroutines_is_left_by_each():
    active = lowering()

    async def brief():
        with active:
            await asyncio.sleep(0)
        return number()

    async def both():
        return await asyncio.gather(brief(), inside(lambda: active)())

    with guard():
        assert asyncio.run(both()) == [EXACT, {LOWERED}]


@pytest.mark.parametrize("context", [*CONTEXTS, "decorated"])
def test_a_generator_and_its_consumer(context):
    def produce():
        yield from (number() for _ in range(3))

    def produce_inside():
        with context():
            yield from produce()

    with guard():
        values = lowering()(produce)() if context == "decorated" else produce_inside()
        assert (next(values), number()) == (LOWERED, EXACT)
        with guard(strict=True, allow="mps-float64"):  # entered later, and still the outer one
            assert (next(values), number()) == (LOWERED, EXACT)
        values.close()


@pytest.mark.parametrize("context", [*CONTEXTS, "decorated"])
def test_an_async_generator_and_its_consumer(context):
    async def produce():
        for _ in range(2):
            yield await numbers()

    async def produce_inside():
        with context():
            async for value in produce():
                yield value

    async def consume():
        values = lowering()(produce)() if context == "decorated" else produce_inside()
        return [(value, number(), await asyncio.create_task(numbers())) async for value in values]

    with guard():
        assert asyncio.run(consume()) == [({LOWERED}, EXACT, {EXACT})] * 2


def test_a_decorated_async_generator_takes_values_errors_and_its_end():
    seen = []

    @lowering()
    async def echo():
        try:
            while True:
                try:
                    seen.append((yield number()))
                except KeyError as error:
                    seen.append(error.args[0])
        finally:
            seen.append(number())

    async def drive():
        values = echo()
        got = [await anext(values), await values.asend("sent"), await values.athrow(KeyError("thrown"))]
        await values.aclose()
        return got

    assert (asyncio.run(drive()), seen) == ([LOWERED] * 3, ["sent", "thrown", LOWERED])


def test_an_async_context_manager_lends_its_guard():
    @asynccontextmanager
    async def session():
        with lowering():
            yield

    async def lowered():
        async with session():
            return await numbers()

    async def both():
        return await asyncio.gather(inside(guard)(), lowered())

    assert asyncio.run(both()) == [{EXACT}, {LOWERED}]


@pytest.fixture
def lent(device):
    with lowering() as active:
        yield active


def test_a_fixture_lends_its_guard(lent):
    assert (number(), current()) == (LOWERED, lent)


def two_numbers(context):
    with context():
        yield number()
        yield


@pytest.mark.parametrize("finish", [list, lambda stream: stream.close()])
@pytest.mark.parametrize("context", CONTEXTS)
def test_a_generator_may_end_on_another_thread(context, finish):
    """As a server's streamed response does."""
    stream = two_numbers(context)
    assert next(stream) == LOWERED
    with ThreadPoolExecutor(1) as pool:
        pool.submit(finish, stream).result()
    assert current() is None
    with guard():
        assert number() == EXACT


class Collects(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient + 0 * gc.collect())


def collect_in_an_op(device):
    with torch.library._scoped_library("scopes_test", "DEF") as library:
        library.define("collect(Tensor x) -> Tensor")
        library.impl("collect", lambda x: x + 0 * gc.collect(), "CompositeExplicitAutograd")
        torch.ops.scopes_test.collect(torch.ones(1, device=device))


COLLECTIONS = {
    "between ops": lambda device: gc.collect(),
    "in a device op": collect_in_an_op,
    "in a CPU op": lambda device: collect_in_an_op("cpu"),
    "in a backward pass": lambda device: Collects.apply(torch.ones((), requires_grad=True)).backward(),
}


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("where", COLLECTIONS)
@pytest.mark.parametrize("context", CONTEXTS)
def test_the_collector_may_close_a_generator_at_any_moment(device, context, where):
    cycle = [two_numbers(context)]
    cycle.append(cycle)
    assert next(cycle[0]) == LOWERED
    gc.disable()
    try:
        del cycle
        COLLECTIONS[where](device)
    finally:
        gc.enable()
    assert current() is None
    with guard():
        assert number() == EXACT
    assert torch._C._is_multithreading_enabled()


def test_an_object_whose_call_is_a_coroutine_can_be_decorated():
    class Handler:
        async def __call__(self):
            return await numbers()

    assert asyncio.run(lowering()(Handler())()) == {LOWERED}


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_module_that_holds_a_used_guard_can_be_copied(copied):
    model = torch.nn.Identity()
    with lowering() as model.guard:
        number()
    with copied(model).guard:
        assert number() == LOWERED


def test_the_first_guard_may_be_inside_a_checkpoint():
    child = run_on_device("""
        from torch.utils.checkpoint import checkpoint

        def layer(x):
            with dispatchguard.guard():
                return x * x

        x = torch.full((64,), 3.0).to("mps").requires_grad_()
        checkpoint(layer, x, use_reentrant=False).sum().backward()
        assert x.grad.tolist() == [6] * 64
        with dispatchguard.guard():
            y = checkpoint(lambda x: torch.dropout(x, 0.5, True), x, use_reentrant=False)
            assert torch.equal(torch.autograd.grad(y.sum(), x)[0] * 3, y)
    """)
    assert child.returncode == 0, child.stderr
