"""A small frozen graph whose quantized constants get their ranges in each way that a graph can give one."""

from graph.cases import const, node


def codes(name, dtype="DT_QUINT8", values=(0, 1, 2, 255)):
    return const(name, dtype, (2, 2), f"int_val: {list(values)}")


def limit(name, *values):
    return const(name, shape=() if len(values) == 1 else (len(values),), values=f"float_val: {list(values)}")


NODES = [
    limit("low", -1),
    limit("high", 254),
    limit("lows", -128, -256),
    limit("highs", 127, 254),
    codes("combined"),
    node("combined/read", "Identity", "combined"),
    node("combined/wide", "Dequantize", "combined/read:0", "low", "high"),
    codes("columns", "DT_QINT8", (-128, 1, 2, 127)),
    node("columns/wide", "Dequantize", "columns", "lows", "highs", mode='s: "SCALED"', axis="i: 1"),
    codes("kernel"),
    node("x", "Placeholder"),
    node("product", "QuantizedMatMul", "x", "kernel", "x", "x", "low", "high"),
]
