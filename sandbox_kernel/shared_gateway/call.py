"""One call, from somebody whom the Hub has vouched for."""

import asyncio
from dataclasses import dataclass, field

from ..api.shared import UPGRADE
from .accounts import Account
from .hub import Member
from .service import Service


@dataclass
class Call:
    service: Service
    member: Member
    token: str = field(repr=False)
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    has_switched: bool = False

    @property
    def account(self) -> Account:
        return self.service.account(self.member.name)

    def switch(self) -> None:
        """From HTTP to the call's own stream."""
        self.has_switched = True
        head = f"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {UPGRADE}\r\n\r\n"
        self.writer.write(head.encode())
