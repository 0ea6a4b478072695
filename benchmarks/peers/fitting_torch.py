"""Updates in hand-written eager torch: `python fitting_torch.py WORKLOAD`."""

import torch
from fitting_workloads import INPUTS, LEAK, RATE, WARM, chosen
from protocol import Unsupported, serve
from torch.nn import functional


def leaves(*arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def by_time(p):
    return [torch.tensor(x).transpose(0, 1).contiguous() for x in (p.u, p.target)]


def rnn(p):
    parameters = leaves(p.m if p.rank else p.w, p.w_in, p.w_out, p.bias, *[p.n] if p.rank else [])
    w, w_in, w_out, bias = parameters[:4]
    u, target = by_time(p)
    mask = None if p.mask is None else torch.tensor(p.mask)  # at 5%, dense beats torch.sparse

    def loss():
        drive = functional.linear(u, LEAK * w_in, LEAK * bias)
        if p.noise:
            drive = drive.add(torch.randn_like(drive), alpha=p.noise)
        recurrent = (LEAK * (w if mask is None else w * mask)).T
        h, rates = torch.zeros(p.batch, p.units), []
        for sample in drive.unbind():
            rates.append(torch.tanh(h))
            sent = rates[-1] @ parameters[4] if p.rank else rates[-1]
            h = torch.addmm(sample.add(h, alpha=1 - LEAK), sent, recurrent)
            h = h.masked_fill(h > p.threshold, 0) if p.threshold else h
        return ((torch.stack(rates) @ w_out.T - target) ** 2).mean()

    return parameters, loss


def gated(p):
    """torch's own fused layers."""
    layer = (torch.nn.GRU if p.kind == "gru" else torch.nn.LSTM)(INPUTS, p.units)
    for parameter, values in zip(layer.parameters(), (p.w_in, p.w, p.bias, p.bias), strict=True):
        parameter.data.copy_(torch.tensor(values))
    (w_out,), (u, target) = leaves(p.w_out), by_time(p)
    layer.bias_hh_l0.requires_grad_(False)
    return [*layer.parameters(), w_out], lambda: ((layer(u)[0] @ w_out.T - target) ** 2).mean()


def conv(p):
    (w,), (u, target) = leaves(p.w), by_time(p)

    def loss():
        h, rates = torch.zeros_like(u[0]), []
        for sample in u:
            rates.append(torch.tanh(h))
            h = torch.lerp(h, functional.conv2d(rates[-1], w, padding=1) + sample, LEAK)
        return ((torch.stack(rates) - target) ** 2).mean()

    return [w], loss


def brain(p):
    gain, drive, w = leaves(p.gain, p.drive, p.w)
    w.requires_grad_(p.learns_weights)
    target, depth = torch.tensor(p.target), int(p.delay.max())
    index = (torch.tensor(p.delay - 1) * p.units + torch.arange(p.units)).flatten()

    def loss():
        e = h = torch.full((p.units,), p.start)
        past, rates, coupling = e.repeat(depth), [], gain * w  # newest first
        for _ in range(p.steps):
            rates.append(e)
            total = (coupling * past.index_select(0, index).view_as(w)).sum(1)
            past = torch.cat([e, past[: -p.units]])
            de = -e + (1 - e) * torch.sigmoid(1.5 * (16 * e - 12 * h + total + drive - 3))
            dh = -h + (1 - h) * torch.sigmoid(1.5 * (15 * e - 3 * h - 3))
            e, h = e.add(de, alpha=p.dt / 2.5), h.add(dh, alpha=p.dt / 3.75)
        return ((torch.stack(rates) - target) ** 2).mean()

    return [gain, drive, w], loss


def prednet(p):
    kernels = dict(zip(p.kernels, leaves(*p.kernels.values()), strict=True))
    frames = torch.tensor(p.u).unbind(1)

    def summed(target, **sources):
        w = torch.cat([kernels[f"{name}_{target}"] for name in sources], 1)
        return functional.conv2d(torch.cat([*sources.values()], 1), w, padding=1)

    def lstm(target, c, **sources):
        u, f, g, o = summed(target, **sources).chunk(4, 1)
        c = torch.sigmoid(f + 1) * c + u.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def errors(k, difference):
        return {f"under{k}": difference.relu(), f"over{k}": (-difference).relu()}

    def loss():
        r0 = c0 = torch.zeros(p.batch, p.units, p.side, p.side)
        r1 = c1 = torch.zeros(p.batch, p.units, p.side // 2, p.side // 2)
        e0, e1, missed = errors(0, r0[:, :1]), errors(1, r1), []
        for frame in frames:
            r1, c1 = lstm("gates1", c1, r1=r1, **e1)
            r0, c0 = lstm("gates0", c0, r0=r0, down=functional.interpolate(r1, p.side), **e0)
            e0 = errors(0, frame - summed("p0", r0=r0).relu())
            pooled = functional.max_pool2d(summed("up", **e0).relu(), 2)
            e1 = errors(1, pooled - summed("p1", r1=r1).relu())
            missed.append(e0["under0"])
        return (torch.stack(missed) ** 2).mean()

    return list(kernels.values()), loss


def build(p):
    if p.kind == "bold":
        raise Unsupported("an update of so many small steps takes many seconds")
    kinds = {"rnn": rnn, "conv": conv, "brain": brain, "prednet": prednet}
    parameters, loss = kinds.get(p.kind, gated)(p)
    optimizer = torch.optim.Adam([x for x in parameters if x.requires_grad], RATE, fused=True)

    def update():
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        for matrix in () if p.sign is None else (parameters[0], parameters[2]):
            sign = torch.from_numpy(p.sign)
            matrix.detach().mul_(sign).clamp_(min=0).mul_(sign)
        return value.item()

    return update


if __name__ == "__main__":
    workload = chosen()
    serve(lambda: build(workload), WARM, workload.block)
