"""Fetches http(s) URLs for users, without letting them reach the server's own network."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterable
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx2

from sgl_mm import __version__
from sgl_mm.errors import RequestError

MAX_REDIRECTS = 5
# IPv6 ranges whose last 32 bits are the IPv4 address that they lead to.
_CARRIES_IPV4 = tuple(map(ip_network, ("::ffff:0:0/96", "64:ff9b::/96", "::/96")))


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if any(address in network for network in _CARRIES_IPV4):
            return is_public(IPv4Address(address.packed[-4:]))
        if address.sixtofour:
            return is_public(address.sixtofour)
        if address.is_site_local or address.is_reserved:
            return False
    return address.is_global and not address.is_multicast


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def new_transport() -> httpx2.AsyncBaseTransport:
    """A bare transport follows no redirects, keeps no cookies and uses no proxy."""
    return httpx2.AsyncHTTPTransport(verify=_tls_context())


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


class Fetcher:
    def __init__(self, allowed_hosts: Iterable[str], timeout: float) -> None:
        self._allowed_hosts = {host.lower().strip("[]") for host in allowed_hosts}
        self._timeout = timeout

    async def fetch(self, url: str, count_bytes: Callable[[int], None]) -> bytes:
        """`count_bytes` hears of each piece as it arrives, and may raise to stop the download."""
        try:
            async with asyncio.timeout(self._timeout):
                return await self._follow(httpx2.URL(url), count_bytes)
        except TimeoutError:
            raise RequestError(f"the URL took over {self._timeout} s, the limit of --media-fetch-timeout") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, OverflowError) as error:
            raise RequestError(f"the URL could not be fetched: {str(error) or type(error).__name__}") from None

    async def _follow(self, url: httpx2.URL, count_bytes: Callable[[int], None]) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            # One per hop: a pooled connection to an address would skip the next name's certificate check.
            async with new_transport() as transport:
                response = await self._get(transport, url)
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    continue
                if response.status_code != 200:
                    raise RequestError(f"the URL answered with status {response.status_code}")
                if response.headers.get("content-encoding", "identity") != "identity":
                    raise RequestError("the URL answered with a compressed body, which was not asked for")
                pieces = []
                async for piece in response.aiter_raw():
                    count_bytes(len(piece))
                    pieces.append(piece)
                return b"".join(pieces)
        raise RequestError(f"the URL redirects more than {MAX_REDIRECTS} times")

    async def _get(self, transport: httpx2.AsyncBaseTransport, url: httpx2.URL) -> httpx2.Response:
        """Connects to an address that was checked, so a name can't resolve elsewhere in between."""
        host = url.raw_host.decode()
        if url.scheme not in ("http", "https") or not host or (url.port or 0) > 65535:
            raise RequestError("the URL, or a redirect from it, is not a valid http or https URL")
        addresses = await resolve(host)
        if host not in self._allowed_hosts and not all(is_public(ip_address(address)) for address in addresses):
            raise RequestError(f"{host} is not a public address; the operator can allow it with --allowed-media-hosts")
        headers = {"Host": url.netloc.decode(), "User-Agent": f"sgl-mm/{__version__}", "Accept-Encoding": "identity"}
        # An address that doesn't answer must leave time for the next.
        extensions = {"sni_hostname": host, "timeout": {"connect": self._timeout / min(len(addresses), 4)}}
        while True:
            request = httpx2.Request(
                "GET", url.copy_with(host=addresses.pop(0)), headers=headers, extensions=extensions
            )
            if url.userinfo:
                request = next(httpx2.BasicAuth(url.username, url.password).auth_flow(request))
            try:
                return await transport.handle_async_request(request)
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                if not addresses:
                    raise
