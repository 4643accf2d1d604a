// ---- BITMAP: a thread's box holds several rows, and a bit marks where each ends. Only its first and last can be split.

template <int LOAD, Level JOIN> DEVICE void bitmap_boxes(const Params& p, const Part& part, u32 pass) {
  const u32 seat = my_thread(pass), box = seat < part.seats ? part.boxes.value(seat, part.boxes.fetch(seat)) : 0;
  const u32 first = box / 2, first_fetched = part.extra.fetch(first);
  u32 open = first, fetched = first_fetched;  // a sum's target is on its way while the sum grows
  Sums sums = {}, head = {};                  // the first sum waits for what earlier boxes carry into it
  walk<LOAD, true>(p, part, pass, seat, sums, [&] {
    if (open == first) head = sums;
    else write_row(p, part.extra.value(open, fetched), sums);
    sums = {}, fetched = part.extra.fetch(++open);
  });
  const bool has_head = open != first, ends_sum = box % 2;
  const Sums carry = carried_in<JOIN>(ends_sum ? Sums{} : sums, has_head || ends_sum);
  if (has_head) head += carry;
  else sums += carry;
  NO_UNROLL for (int last = !has_head; last <= ends_sum; last++)
    deliver(p, last ? part.extra.value(open, fetched) : part.extra.value(first, first_fetched), last ? sums : head);
}
