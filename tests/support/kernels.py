"""A blocking client that drives a kernel as a frontend does."""

import ast
from dataclasses import dataclass, field


@dataclass
class Result:
    reply: dict
    messages: list = field(repr=False)

    def of(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    def stream(self, name):
        return "".join(content["text"] for content in self.of("stream") if content["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def table(self):
        return "".join(content["data"]["text/plain"] for content in self.of("display_data"))


class Kernel:
    def __init__(self, manager):
        self.manager = manager
        self.client = manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code, **options):
        messages = []
        reply = self.client.execute_interactive(code, output_hook=messages.append, timeout=120, **options)
        return Result(reply["content"], messages)

    def ok(self, code):
        result = self.run(code)
        assert result.reply["status"] == "ok", (result.reply, result.stream("stderr"))
        return result

    def value(self, expression, setup="import os, sys"):
        """Evaluate an expression in the kernel, and return its value. Its repr must be a literal."""
        result = self.ok(f"{setup}\nprint(repr(({expression})))")
        return ast.literal_eval(result.stdout.splitlines()[-1])

    def error(self, code):
        """Return the name of the exception that the code raises, or None."""
        return self.run(f"import os, sys\n{code}").reply.get("ename")

    def run_all(self, cells):
        """Send all the cells at once. Return their replies, and what each printed."""
        printed = {self.client.execute(cell): "" for cell in cells}
        last = list(printed)[-1]
        while True:
            message = self.client.get_iopub_msg(timeout=60)
            request, content = message["parent_header"].get("msg_id"), message["content"]
            if request in printed and message["msg_type"] == "stream":
                printed[request] += content["text"]
            if request == last and content.get("execution_state") == "idle":
                return list(map(self.reply_to, printed)), list(printed.values())

    def begin(self, code):
        """Send a cell, and return its id once it is running."""
        request = self.client.execute(f"print('begun', flush=True)\n{code}")
        self.until(lambda message: "begun" in message["content"].get("text", ""), request)
        return request

    def until(self, wanted, request=None):
        """Read iopub up to the first wanted message."""
        while True:
            message = self.client.get_iopub_msg(timeout=60)
            if request in (None, message["parent_header"].get("msg_id")) and wanted(message):
                return message

    def reply_to(self, request):
        while (message := self.client.get_shell_msg(timeout=60))["parent_header"].get("msg_id") != request:
            pass
        return message["content"]

    def control(self, kind, content):
        request = self.client.session.msg(kind, content)
        self.client.control_channel.send(request)
        while (reply := self.client.get_control_msg(timeout=60))["parent_header"]["msg_id"] != request["msg_id"]:
            pass
        return reply["content"]

    def restart(self, **options):
        self.manager.restart_kernel(**options)
        self.client.wait_for_ready(60)

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)
