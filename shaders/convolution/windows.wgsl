// A convolution as a matrix product for each group: its filters times the windows of its images.
// A pixel is one result's (image, y, x), and a tap is one term's (channel, i, j). A window is read where it lies.

const NO_TAP = 0x80000000u;  // a row outside every image

// One index of the product, as its shares of a value's address and of that value's row and column in the image.
struct Place {
    window: u32,
    other: u32,  // of a pixel in the output, and of a tap in the filters
    point: vec2u,
}

// A workgroup's part of the product, with the first of its features and of its pixels.
struct Part {
    group: u32,
    feature: u32,
    pixel: u32,
    split: u32,
}

// Neighbouring workgroups share pixels, so that the images are read from memory once.
fn part_at(index: u32, features: u32, pixels: u32) -> Part {
    let feature_tiles = (params.feature + features - 1u) / features;
    let pixel_tiles = (params.pixels + pixels - 1u) / pixels;
    let feature = index % feature_tiles * features;
    let pixel = index / feature_tiles % pixel_tiles * pixels;
    let product = index / feature_tiles / pixel_tiles;
    return Part(product / params.splits, feature, pixel, product % params.splits);
}

// The first and the end of a split's runs, out of `count`.
fn share_of(split: u32, count: u32) -> vec2u {
    return count * (split + vec2u(0u, 1u)) / params.splits;
}

// An index as three coordinates. A GPU is slow at dividing integers, and in floats this is exact up to 2²¹.
fn unflattened(index: u32, sizes: vec2u, inverses: vec2f) -> vec3u {
    let whole = f32(index);
    let line = floor((whole + 0.5) * inverses.y);
    let plane = floor((line + 0.5) * inverses.x);
    return vec3u(vec3f(plane, line - plane * f32(sizes.x), whole - line * f32(sizes.y)));
}

// Past the last pixel it is the last, whose result is then not stored.
fn pixel_at(group: u32, index: u32) -> Place {
    let at = unflattened(min(index, params.pixels - 1u), vec2u(params.y, params.x), vec2f(params.y_inverse, params.x_inverse));
    return Place(
        params.windows_first + group * params.windows_group + dot(at, vec3u(params.windows_image, params.windows_y, params.windows_x)),
        params.output_first + group * params.output_group + dot(at, vec3u(params.output_image, params.output_y, params.output_x)),
        at.yz * vec2u(params.y_step, params.x_step) + vec2u(params.top, params.left),
    );
}

fn tap_at(index: u32) -> Place {
    let at = unflattened(index, vec2u(params.i, params.j), vec2f(params.i_inverse, params.j_inverse));
    return Place(
        dot(at, vec3u(params.windows_channel, params.windows_i, params.windows_j)),
        dot(at, vec3u(params.filters_channel, params.filters_i, params.filters_j)),
        vec2u(select(NO_TAP, at.y * params.i_step, index < params.columns), at.z * params.j_step),
    );
}

// The padding is zeros. A negative row or column wraps around, so one comparison serves both edges.
fn window_value(pixel: Place, tap: Place) -> f32 {
    let is_inside = all(pixel.point + tap.point < vec2u(params.height, params.width));
    return select(0.0, windows_load(select(0u, pixel.window + tap.window, is_inside)), is_inside);
}

fn filter_at(group: u32, feature: u32) -> u32 {
    return params.filters_first + group * params.filters_group + feature * params.filters_feature;
}

fn filter_value(first: u32, tap: Place) -> f32 {
    let is_tap = tap.point.x != NO_TAP;
    return select(0.0, filters_load(first + select(0u, tap.other, is_tap)), is_tap);
}

// Only the first share of a split sum has the bias.
fn with_bias(group: u32, feature: u32, split: u32, sum: f32) -> f32 {
    var result = sum;
    if params.has_bias != 0u && split == 0u {
        result += bias_load(params.bias_first + group * params.bias_group + feature * params.bias_feature);
    }
    return result;
}

// Each share has an output of its own.
fn output_at(feature: u32, pixel: Place, split: u32) -> u32 {
    return pixel.other + feature * params.output_feature + split * params.output_split;
}
