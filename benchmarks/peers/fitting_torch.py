"""Updates in hand-written eager torch: `python fitting_torch.py WORKLOAD`."""

import torch
from fitting_workloads import INPUTS, LEAK, RATE, WARM, chosen
from protocol import serve
from torch.nn import functional


def leaves(*arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def by_time(p):
    return [torch.tensor(x).transpose(0, 1).contiguous() for x in (p.u, p.target)]


def rnn(p):
    w, w_in, w_out, bias = parameters = leaves(p.w, p.w_in, p.w_out, p.bias)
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
            h = torch.addmm(sample.add(h, alpha=1 - LEAK), rates[-1], recurrent)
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


def build(p):
    parameters, loss = {"rnn": rnn, "conv": conv, "brain": brain}.get(p.kind, gated)(p)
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
