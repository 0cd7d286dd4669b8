"""Which token the hosts of a PyTorch job use, and what they are told if they cannot join."""

from fabric.jobs import job

PROGRAM = """
    import pathlib
    import torch.distributed as dist
    import torch
    from distops.transport.fabric import library, token

    folder, tokens = pathlib.Path(os.environ["HOME"]), []
    new = token.new
    def attempt(name, home=".", given=None):
        os.environ["HOME"] = str(folder / home)
        os.makedirs(os.environ["HOME"], exist_ok=True)
        os.environ.update({"DISTOPS_TOKEN": given or ""})
        token.from_home()
        token.new = lambda: tokens.append(new()) or tokens[-1]
        store = dist.FileStore(str(folder / name), -1)
        try:
            dist.init_process_group("distops", store=store, rank=rank, world_size=size)
        except (RuntimeError, distops.DistopsError) as error:
            return say(name, error)
        finally:
            token.new = new
        dist.all_reduce(x := torch.tensor([rank + 1]))
        side = dist.new_group([0, 1])
        dist.all_reduce(x, group=side)
        dist.destroy_process_group()
        stored = (folder / name).read_bytes()
        assert token.find() not in stored
        say(name, x.item(), [tokens.pop().encode() in stored for _ in range(len(tokens))])

    attempt("shared")
    attempt("given", home=str(rank), given="a secret that both know")
    attempt("apart", home=str(rank))
    attempt("half", home=str(rank), given="a secret" * rank)
    if rank == 1:
        library.path.cache_clear()
        library._WHEELS, library._NAME = (), "libfabric.so.absent"
    attempt("lacking")
    """


def test_only_hosts_without_a_common_token_take_one_through_the_store(tmp_path):
    for rank, said in enumerate(job("ab", PROGRAM, HOME=tmp_path)):
        shared, given, apart, half, lacking = said.splitlines()
        assert (shared, given) == ("shared 6 []", "given 6 []")
        assert apart == ("apart 6 [True]" if rank == 0 else "apart 6 []")
        assert "rank 0 has another token than rank 1. Set DISTOPS_TOKEN" in half
        assert "on rank 1" in lacking and "pip install 'distops[fabric]'" in lacking
