"""The shim and the clients learn of replicas a moment after the scheduler does."""

from tests.support.waiting import until


async def until_known(caller, replicas):
    """Returns the caller, once its shim and its client both know that many ready replicas."""

    async def known():
        last = {"x-dpmesh-replica": f"r{replicas - 1}"}
        async with caller.http.get(f"{caller.url}/server_info", headers=last) as response:
            return (
                "replica_not_found" not in await response.text()
                and len(router.directory.routes()) == replicas
            )

    await (router := caller.client._router).open()
    await until(known)
    return caller
