"""Calls to etcd 3.4 or later, through the JSON gateway that it serves on its client port."""

import http.client
import json
import ssl
from contextlib import closing
from typing import Any

from embedps._core.errors import InvalidArgument, Unavailable
from embedps_server.config import EtcdAccess

_ANSWER_SECONDS = 1.5


class Etcd:
    """Any thread may call it. A call may reach several members, so it must bear repeating."""

    def __init__(self, access: EtcdAccess) -> None:
        self._access, self._token = access, ""
        # The member that answered last comes first.
        self._endpoints = access.endpoints
        self._tls: ssl.SSLContext | None = None
        if access.ca_file:
            try:
                self._tls = ssl.create_default_context(cafile=access.ca_file)
                if access.cert_file:
                    self._tls.load_cert_chain(access.cert_file, access.key_file, password="")
            except OSError as error:
                raise InvalidArgument(f"cannot use the certificates for {access.url}: {error}") from None

    def call(self, path: str, request: dict[str, Any]) -> dict[str, Any]:
        problems = []
        for endpoint in self._endpoints:
            try:
                reply = self._call_as_user(endpoint, path, request)
            except (OSError, ValueError, http.client.HTTPException, Unavailable) as error:
                problems.append(f"{endpoint}: {error}")
                continue
            self._endpoints = (endpoint, *(each for each in self._access.endpoints if each != endpoint))
            return reply
        raise Unavailable(f"etcd does not serve the catalog: {'; '.join(problems)}")

    def _call_as_user(self, endpoint: str, path: str, request: dict[str, Any]) -> dict[str, Any]:
        if self._access.user is None:
            return self._post(endpoint, path, request, "")
        if self._token:
            try:
                return self._post(endpoint, path, request, self._token)
            except Unavailable:
                pass  # Tokens expire, and each member has its own.
        login = {"name": self._access.user, "password": self._access.password}
        self._token = self._post(endpoint, "auth/authenticate", login, "").get("token", "")
        return self._post(endpoint, path, request, self._token)

    def _post(self, endpoint: str, path: str, request: dict[str, Any], token: str) -> dict[str, Any]:
        connection = (
            http.client.HTTPSConnection(endpoint, timeout=_ANSWER_SECONDS, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(endpoint, timeout=_ANSWER_SECONDS)
        )
        with closing(connection):
            connection.request(
                "POST", f"/v3/{path}", json.dumps(request), {"Authorization": token} if token else {}
            )
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        reply = json.loads(text) if text.startswith("{") else {"error": text or response.reason}
        if response.status != 200 or "error" in reply:
            raise Unavailable(str(reply.get("message") or reply.get("error")).strip()[:200])
        return reply
