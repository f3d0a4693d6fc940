/* The buffer rotations of csrc/at_receiver.h and csrc/at_sender.h, for Spin.

   Define BUFFERS and AT_SENDER. A buffer is one word. A rank issues its stores when its call
   begins. With no fence, each may land at any later time, even after the call has ended, and within
   a call a rank wipes and reads in any order, as the threads of a grid do. Spin reports a word that
   is accepted by the wrong call, or with the wrong value, as a failed assertion, and a lost word as
   an invalid end state.

   LATE_WIPES lets a wipe take effect for peers after its grid has completed, which PTX allows and
   no GPU is known to do. NO_REPEAT sends a word as it is, although the slot holds the same.
   EACH_READER lets a store at the sender reach its readers at different times, as PTX allows. */

#define RANKS 3
#define CALLS 7
#define REPEAT 3

#ifndef LATE_WIPES
#define LATE_WIPES 0
#endif
#ifndef EACH_READER
#define EACH_READER 0
#endif
#ifndef NO_REPEAT
#define NO_REPEAT 0
#endif

/* A store, with what only the model knows: the call that made it, and the value that it means. */
typedef Word { byte wire; byte call; byte value };

Word memory[RANKS * RANKS * BUFFERS];
Word in_flight[RANKS * RANKS * BUFFERS];

#define at(sender, receiver, call) \
  (((sender) * RANKS + (AT_SENDER && !EACH_READER -> 0 : (receiver))) * BUFFERS + (call) % BUFFERS)
#define peer(step) ((_pid + (step)) % RANKS)
#define seen(step) history[(step) * BUFFERS + call % BUFFERS]
#define incoming(step) memory[at(peer(step), _pid, call)]
#define wiped (wipe_in_flight && wipe_call % BUFFERS == call % BUFFERS)
#define has_arrived(step) (!wiped && incoming(step).wire != seen(step))
#define can_land(step, ago) (call >= ago && in_flight[at(_pid, peer(step), call - ago)].wire)

inline set(word, a, b, c) { word.wire = a; word.call = b; word.value = c }

inline begin_call(payload) {
  wire = (AT_SENDER && !NO_REPEAT && payload == seen(0) -> REPEAT : payload);
  seen(0) = (AT_SENDER -> wire : 0);
  set(in_flight[at(_pid, peer(1), call)], wire, call, payload);
  set(in_flight[at(_pid, peer(2), call)], wire, call, payload);
  wire = 0; running = true; to_read[1] = true; to_read[2] = true; to_wipe = !AT_SENDER
}

inline land(step, ago) {
  i = at(_pid, peer(step), call - ago);
  set(memory[i], in_flight[i].wire, in_flight[i].call, in_flight[i].value);
  set(in_flight[i], 0, 0, 0);
  i = 0
}

inline read(step) {
  assert(incoming(step).call == call);
  assert(incoming(step).value == (incoming(step).wire == REPEAT -> seen(step) : incoming(step).wire));
  seen(step) = (AT_SENDER -> incoming(step).wire : 0);
  to_read[step] = false
}

inline wipe(of_call) {
  set(memory[at(peer(1), _pid, of_call)], 0, 0, 0);
  set(memory[at(peer(2), _pid, of_call)], 0, 0, 0)
}

active [RANKS] proctype rank() {
  byte call, wire, i, wipe_call;
  byte history[RANKS * BUFFERS];
  bool running, to_read[RANKS], to_wipe, wipe_in_flight;

  do
  /* Rank 0 sends either of two values, and the others always the same one. */
  :: d_step { !running && call < CALLS -> begin_call(1) }
  :: d_step { !running && call < CALLS && AT_SENDER && _pid == 0 -> begin_call(2) }
  :: d_step { can_land(1, 0) -> land(1, 0) }
  :: d_step { can_land(2, 0) -> land(2, 0) }
  :: d_step { can_land(1, 1) -> land(1, 1) }
  :: d_step { can_land(2, 1) -> land(2, 1) }
  :: d_step { to_read[1] && has_arrived(1) -> read(1) }
  :: d_step { to_read[2] && has_arrived(2) -> read(2) }
  :: d_step { to_wipe -> to_wipe = false; wipe(call + BUFFERS - 1) }
  /* A rank sees its own wipe at once, wherever it is. One rank with late wipes shows the effect. */
  :: d_step {
       LATE_WIPES && _pid == 0 && to_wipe && !wipe_in_flight ->
       to_wipe = false; wipe_in_flight = true; wipe_call = call + BUFFERS - 1
     }
  :: d_step { wipe_in_flight -> wipe(wipe_call); wipe_in_flight = false; wipe_call = 0 }
  :: d_step { running && !(to_read[1] || to_read[2] || to_wipe) -> running = false; call++ }
  :: call == CALLS && !can_land(1, 1) && !can_land(2, 1) && !wipe_in_flight -> break
  od
}
