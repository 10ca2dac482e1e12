import numpy as np

from tests.ops.case import Case
from tests.ops.samples import draw, flags

FILTERS = [
    "lanczos1",
    "lanczos3",
    "lanczos5",
    "gaussian",
    "box",
    "triangle",
    "keyscubic",
    "mitchellcubic",
]


def resizes(rng):
    x = draw(rng, (2, 6, 5, 2))
    for method in ("Bilinear", "NearestNeighbor", "Bicubic", "Area"):
        name = f"Resize{method}"
        names = ["align_corners"] + ["half_pixel_centers"] * (method != "Area")
        for mode in flags(*names):
            for size in ((11, 3), (1, 10), (4, 5)):
                yield Case(name, [x, np.int32(size)], mode)
            if method != "Area" and not all(mode.values()):
                like = np.int32(x.shape[1:3]) if method == "NearestNeighbor" else x
                yield Case(f"{name}Grad", [draw(rng, (2, 4, 9, 2)), like], mode)
        for dtype in (np.uint8, np.float16, np.float64):
            yield Case(name, [draw(rng, (1, 1, 3, 1), dtype), np.int32([2, 7])])
        yield Case(name, [x[:0], np.int32([2, 2])])
        yield Case(name, [x, np.int32([0, 2])])
        yield Case(name, [x[0], np.int32([2, 2])])
    for kernel in FILTERS:
        for mode in flags("antialias"):
            attrs = mode | {"kernel_type": kernel}
            transform = [np.float32([0.5, 1.7]), np.float32([0, -1.2])]
            yield Case("ScaleAndTranslate", [x, np.int32([3, 9]), *transform], attrs, gradient=(0,))
    inputs = [draw(rng, (2, 3, 9, 2)), x, *transform]
    yield Case("ScaleAndTranslateGrad", inputs, gradient=(0,))


def crops(rng):
    x, owners = draw(rng, (2, 6, 5, 2)), np.int32([1, 0, 1])
    boxes = np.float32([[0.11, 0.22, 0.83, 0.9], [0.93, 0.7, 0.14, 0.3], [-0.4, 0.3, 0.7, 1.45]])
    for method in ("bilinear", "nearest"):
        attrs = {"method": method, "extrapolation_value": 7.0}
        for size in ((3, 4), (1, 2)):
            yield Case("CropAndResize", [x, boxes, owners, np.int32(size)], attrs, gradient=(0,))
        dy = draw(rng, (3, 3, 4, 2))
        attrs = {"method": method, "T": np.float32}
        yield Case("CropAndResizeGradImage", [dy, boxes, owners, np.int32(x.shape)], attrs)
    yield Case("CropAndResizeGradBoxes", [dy, x, boxes, owners])
    yield Case("CropAndResizeGradBoxes", [dy[:, :1], x, boxes, owners])
    whole = np.float32([[0, 0, 1, 1]])
    size = np.int32([6, 3])
    yield Case(
        "CropAndResize", [draw(rng, x.shape, np.uint8), whole, owners[:1], size], gradient=()
    )
    yield Case("CropAndResize", [x, boxes[:0], owners[:0], size])
    yield Case("CropAndResize", [x, boxes, owners + 1, size])


def colours(rng):
    x = draw(rng, (2, 2, 3, 3), low=0, high=1)
    edges = np.float32([[[0, 0, 0], [1, 1, 1], [1, 0, 0], [1, 1, 0], [0, 1, 1], [1, 0, 1]]])
    for images in (x, edges):
        yield Case("RGBToHSV", [images])
        yield Case("HSVToRGB", [images])
        for amount in (0.3, 1.7):
            yield Case("AdjustContrastv2", [images, np.float32(amount)])
            yield Case("AdjustSaturation", [images, np.float32(amount)])
            yield Case("AdjustHue", [images, np.float32(amount - 1)])
    yield Case("RGBToHSV", [x[..., :2]])
    yield Case("AdjustHue", [np.float32([[[0.9, 0.5, 0.1], [0.2, 0.4, 0.8]]]), np.float32(0.04)])


def suppression(rng):
    boxes, scores = draw(rng, (20, 4), low=0, high=1), np.round(draw(rng, (20,), low=0), 1)
    boxes[3], boxes[4, 2:] = boxes[2], boxes[4, :2]
    for limit, most in ((5, 0.5), (30, 0.2), (30, 0.0), (30, 1.0), (0, 0.5), (5, 1.5)):
        inputs = [boxes, scores, np.int32(limit), np.float32(most), np.float32(0.5)]
        yield Case("NonMaxSuppression", inputs[:3], {"iou_threshold": most})
        yield Case("NonMaxSuppressionV2", inputs[:4])
        yield Case("NonMaxSuppressionV3", inputs)
        yield Case("NonMaxSuppressionV4", inputs, {"pad_to_max_output_size": True})
        for sigma in (0, 0.3):
            yield Case("NonMaxSuppressionV5", [*inputs, np.float32(sigma)])
    inputs[3] = np.float32(0.8)
    yield Case("NonMaxSuppressionV3", [boxes[:0], scores[:0], *inputs[2:]])
    yield Case("NonMaxSuppressionWithOverlaps", [draw(rng, (20, 20), high=1), *inputs[1:]])
    corners = draw(rng, (700, 2), low=0, high=1)
    crowd = [np.hstack([corners, corners + 0.2]), np.round(draw(rng, (700,)), 2)]
    for limit, most in ((500, 0.3), (140, 0.8)):
        yield Case("NonMaxSuppressionV2", [*crowd, np.int32(limit), np.float32(most)])
    for shared in (1, 3):
        boxes, scores = draw(rng, (2, 8, shared, 4), low=-0.2, high=1.2), draw(rng, (2, 8, 3))
        for mode in flags("pad_per_class", "clip_boxes"):
            limits = [np.int32(2), np.int32(shared * 3), np.float32(0.3), np.float32(0.1)]
            yield Case("CombinedNonMaxSuppression", [boxes, scores, *limits], mode)
    logits = [draw(rng, (30, 4), low=0, high=1), draw(rng, (30,)), np.int32(30)]
    yield Case("NonMaxSuppressionV5", [*logits, *np.float32([0.5, -np.inf, 0.5])])


def cases(rng):
    for family in (resizes, crops, colours, suppression):
        yield from family(rng)
