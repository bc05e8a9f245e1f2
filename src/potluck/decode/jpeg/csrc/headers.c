/* The markers up to the scan. Only what libjpeg reads without a warning or a guess is accepted. */
#include "baseline.h"

enum {
    SOF0 = 0xC0,
    SOF1 = 0xC1,
    DHT = 0xC4,
    SOI = 0xD8,
    SOS = 0xDA,
    DQT = 0xDB,
    DRI = 0xDD,
    APP0 = 0xE0,
    APP1 = 0xE1,
    APP2 = 0xE2,
    APP14 = 0xEE,
    APP15 = 0xEF,
    COM = 0xFE,
    TABLE_SLOTS = 4,
    ADOBE_YCBCR = 1,
};

/* A later table replaces an earlier one in its slot, so slots are resolved only at the scan. */
typedef struct {
    const uint8_t *quantisation[TABLE_SLOTS], *dc[TABLE_SLOTS], *ac[TABLE_SLOTS];
    uint8_t ids[3], quantisation_slots[3];
    bool jfif, adobe;
    int adobe_transform;
} Seen;

static int two_bytes(const uint8_t *at)
{
    return at[0] << 8 | at[1];
}

static bool starts_with(const uint8_t *body, int size, const char *name, int length)
{
    return size >= length && memcmp(body, name, length) == 0;
}

/* Tables of 16-bit values have a high nibble in their slot, and are declined with the bad slots. */
static bool read_quantisation(const uint8_t *body, int size, Seen *seen)
{
    for (; size > 0; body += 65, size -= 65) {
        if (size < 65 || body[0] >= TABLE_SLOTS || memchr(body + 1, 0, 64))
            return false;
        seen->quantisation[body[0]] = body + 1;
    }
    return true;
}

static bool read_huffman(const uint8_t *body, int size, Seen *seen)
{
    while (size > 0) {
        int kind = body[0] >> 4, slot = body[0] & 15, symbols = 0;
        if (size < 1 + MAX_CODE_LENGTH || kind > 1 || slot >= TABLE_SLOTS)
            return false;
        for (int length = 1; length <= MAX_CODE_LENGTH; length++)
            symbols += body[length];
        int used = 1 + MAX_CODE_LENGTH + symbols;
        if (symbols > 256 || used > size)
            return false;
        (kind ? seen->ac : seen->dc)[slot] = body + 1;
        body += used;
        size -= used;
    }
    return true;
}

static bool read_sampling(int component, int sampling, Frame *frame)
{
    if (component > 0)
        return sampling == 0x11;
    /* A scan of one component has one block in each MCU, whatever its sampling. */
    frame->across = frame->channels == 1 ? 1 : sampling >> 4;
    frame->down = frame->channels == 1 ? 1 : sampling & 15;
    /* libjpeg repeats chroma rows of one or two samples instead of interpolating them. */
    if (frame->across == 2 && frame->width <= 4)
        return false;
    return sampling == 0x11 || sampling == 0x21 || sampling == 0x22;
}

static bool read_frame(const uint8_t *body, int size, Seen *seen, Frame *frame)
{
    if (frame->channels || size < 6 || body[0] != 8)
        return false;
    frame->height = two_bytes(body + 1);
    frame->width = two_bytes(body + 3);
    frame->channels = body[5];
    if (frame->height < 1 || frame->height > MAX_SIDE || frame->width < 1 || frame->width > MAX_SIDE)
        return false;
    if ((frame->channels != 1 && frame->channels != 3) || size != 6 + 3 * frame->channels)
        return false;
    for (int c = 0; c < frame->channels; c++) {
        const uint8_t *fields = body + 6 + 3 * c;
        if (memchr(seen->ids, fields[0], c) || !read_sampling(c, fields[1], frame) ||
            fields[2] >= TABLE_SLOTS)
            return false;
        seen->ids[c] = fields[0];
        seen->quantisation_slots[c] = fields[2];
    }
    frame->mcu_blocks = frame->across * frame->down + frame->channels - 1;
    frame->mcus_across = divide_up(frame->width, 8 * frame->across);
    frame->mcus_down = divide_up(frame->height, 8 * frame->down);
    return true;
}

/* A segment that has one of these names and is cut short makes Pillow fail, or libjpeg overlook it. */
static bool read_application(int marker, const uint8_t *body, int size, Seen *seen)
{
    if (marker == APP0 && starts_with(body, size, "JFIF", 4)) {
        seen->jfif = true;
        return size >= 14 && body[4] == 0 && body[5] == 1;
    }
    if (marker == APP14 && starts_with(body, size, "Adobe", 5)) {
        if (size < 12)
            return false;
        seen->adobe = true;
        seen->adobe_transform = body[11];
    }
    return !(marker == APP2 && starts_with(body, size, "ICC_PROFILE", 11) && size < 14);
}

static bool is_ycbcr(const Seen *seen)
{
    if (seen->jfif)
        return true;
    return seen->adobe ? seen->adobe_transform == ADOBE_YCBCR : memcmp(seen->ids, "RGB", 3) != 0;
}

static bool read_scan(const uint8_t *body, int size, const Seen *seen, Frame *frame)
{
    static const uint8_t WHOLE_BLOCKS[] = {0, 63, 0};
    int channels = frame->channels;
    if (!channels || size != 4 + 2 * channels || body[0] != channels ||
        memcmp(body + size - 3, WHOLE_BLOCKS, 3) != 0)
        return false;
    for (int c = 0; c < channels; c++) {
        int id = body[1 + 2 * c], dc = body[2 + 2 * c] >> 4, ac = body[2 + 2 * c] & 15;
        if (id != seen->ids[c] || dc >= TABLE_SLOTS || ac >= TABLE_SLOTS)
            return false;
        Component component = {seen->quantisation[seen->quantisation_slots[c]], seen->dc[dc], seen->ac[ac]};
        if (!component.quantisation || !component.dc || !component.ac)
            return false;
        frame->components[c] = component;
    }
    frame->scan = body + size;
    return channels == 1 || is_ycbcr(seen);
}

static bool read_segment(int marker, const uint8_t *body, int size, Seen *seen, Frame *frame)
{
    switch (marker) {
    case SOF0:
    case SOF1:
        return read_frame(body, size, seen, frame);
    case DHT:
        return read_huffman(body, size, seen);
    case DQT:
        return read_quantisation(body, size, seen);
    case DRI:
        if (size == 2)
            frame->restart_interval = two_bytes(body);
        return size == 2;
    case SOS:
        return read_scan(body, size, seen, frame);
    case COM:
        return true;
    default:
        return marker >= APP0 && marker <= APP15 && read_application(marker, body, size, seen);
    }
}

bool read_headers(const uint8_t *file, size_t size, Frame *frame)
{
    if (size < 2 || file[0] != 0xFF || file[1] != SOI)
        return false;
    Seen seen = {0};
    *frame = (Frame){.start = file, .end = file + size};
    for (const uint8_t *at = file + 2; !frame->scan;) {
        if (frame->end - at < 4 || at[0] != 0xFF)
            return false;
        int length = two_bytes(at + 2);
        if (length < 2 || length > frame->end - at - 2)
            return false;
        if (!read_segment(at[1], at + 4, length - 2, &seen, frame))
            return false;
        at += 2 + length;
    }
    return true;
}

size_t copy_app1_segments(const uint8_t *file, const Frame *frame, uint8_t *out)
{
    size_t size = 0;
    for (const uint8_t *at = file + 2, *next; at < frame->scan; at = next) {
        next = at + 2 + two_bytes(at + 2);
        if (at[1] != APP1)
            continue;
        if (out)
            memcpy(out + size, at, next - at);
        size += next - at;
    }
    return size;
}
