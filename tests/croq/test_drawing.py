from croq.reports.drawing import svg


def test_the_same_plot_gives_the_same_file():
    assert len({svg(lambda axes: axes.plot([1, 3, 2], marker="o")) for _ in range(2)}) == 1
