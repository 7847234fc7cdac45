"""Draws the speeds beside llama.cpp's."""

import statistics


def draw(bars, title, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "lockstep", "font.size": 9}
    names = list(dict.fromkeys(name for group in bars.values() for name in group))
    colours = dict(
        zip(names, ["#1f5fa8", "#8db8e3", "#777777", "#e0a030", "#b56a12", "#4a9a62"], strict=False)
    )
    count = sum(len(group) + 1 for group in bars.values())
    figure, axes = pyplot.subplots(figsize=(7.5, 0.2 * count + 0.9), layout="constrained")
    place, ticks = 0, []
    for group in bars.values():
        ticks.append(place + (len(group) - 1) / 2)
        for name, values in group.items():
            middle, low, high = statistics.median(values), min(values), max(values)
            axes.barh(place, middle, 0.9, color=colours[name])
            axes.plot([low, high], [place, place], color="black", linewidth=0.8)
            axes.text(high + 0.06, place, f"{middle:.2f}  {name}", va="center")
            place += 1
        place += 1
    axes.axvline(1, color="#777777", linewidth=0.8, linestyle=":")
    axes.set(yticks=ticks, yticklabels=list(bars), ylim=(place - 1, -1), title=title)
    axes.set(xlim=(0, axes.get_xlim()[1] * 1.4))
    axes.set_xlabel("tokens a second, as a multiple of llama.cpp's one stream (median and range)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
