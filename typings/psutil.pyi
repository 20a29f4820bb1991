class Memory:
    rss: int

class Process:
    def memory_info(self) -> Memory: ...
