package fusefs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"stagefs/internal/keeper"
)

const (
	// ledgerName holds the layout's version. A release takes only a ledger whose name it knows.
	ledgerName = "requests.1"
	// ledgerSlots is more readers than memory allows. A page costs memory only once it is used.
	ledgerSlots = 1 << 21
	// mainConn stands for the main mount where a sealed one has its generation.
	mainConn = 0
	// notedSize is the part of a request's header that has its length, opcode and ID.
	notedSize = 16
)

// ledger is shared memory with the request that each reader has taken from the kernel.
//
// Before Linux 6.9 the kernel cannot send a request again, and one that a killed process had
// read would wait for good. It fails them when the descriptor that read them is closed, but a
// process with a stuck thread closes none. So the successor answers them, from this record.
type ledger struct {
	*ledgerMemory

	mu   sync.Mutex
	free []*ledgerSlot

	inherited uint64              // how many slots the predecessors used
	lost      map[uint32][]uint64 // the predecessors' requests, by connection
}

type ledgerMemory struct {
	used  atomic.Uint64
	slots [ledgerSlots]ledgerSlot
}

// ledgerSlot is one reader's. The kernel itself writes head, in the call that
// takes the request, so no kill can come between the taking and the record.
type ledgerSlot struct {
	head [notedSize]byte
	conn uint32
}

// openLedger takes over the keeper's ledger, or gives it a new one. The mapping lasts as long as the process.
func openLedger(k *keeper.Client) (l *ledger, err error) {
	const size = int(unsafe.Sizeof(ledgerMemory{}))
	fd, inherited := k.Take(ledgerName)
	if !inherited {
		if fd, err = unix.MemfdCreate("stagefs-requests", unix.MFD_CLOEXEC); err != nil {
			return nil, fmt.Errorf("making shared memory: %w", err)
		}
	}
	defer unix.Close(fd)
	if err := errors.Join(unix.Ftruncate(fd, int64(size)), k.Store(ledgerName, fd)); err != nil {
		return nil, fmt.Errorf("keeping shared memory: %w", err)
	}
	mem, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("mapping shared memory: %w", err)
	}
	return newLedger((*ledgerMemory)(unsafe.Pointer(&mem[0]))), nil
}

func newLedger(memory *ledgerMemory) *ledger {
	l := &ledger{ledgerMemory: memory, inherited: memory.used.Load(), lost: map[uint32][]uint64{}}
	for i := range l.inherited {
		slot := &l.slots[i]
		if id := binary.NativeEndian.Uint64(slot.head[8:]); id != 0 {
			l.lost[slot.conn] = append(l.lost[slot.conn], id)
		}
	}
	return l
}

// failLost answers the requests that predecessors took from a connection. It must come before this
// process reads from that. The kernel refuses the answer to a request that has had one.
func (l *ledger) failLost(conn uint32, device int) {
	for _, id := range l.lost[conn] {
		abort(device, id)
	}
}

// abort fails a request as the kernel does when its server has gone.
func abort(device int, id uint64) {
	status := -int32(unix.ECONNABORTED)
	reply := binary.NativeEndian.AppendUint32(nil, uint32(outHeaderSize))
	reply = binary.NativeEndian.AppendUint32(reply, uint32(status))
	_, _ = unix.Write(device, binary.NativeEndian.AppendUint64(reply, id))
}

// recycle frees the slots that predecessors used, once failLost has been called for every connection.
func (l *ledger) recycle() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.inherited {
		l.slots[i].head = [notedSize]byte{}
		l.free = append(l.free, &l.slots[i])
	}
}

func (l *ledger) take(conn uint32) *ledgerSlot {
	l.mu.Lock()
	defer l.mu.Unlock()
	var slot *ledgerSlot
	if last := len(l.free) - 1; last >= 0 {
		slot, l.free = l.free[last], l.free[:last]
	} else {
		slot = &l.slots[l.used.Add(1)-1]
	}
	slot.conn = conn // which also brings the page in
	return slot
}

func (l *ledger) give(slot *ledgerSlot) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.free = append(l.free, slot)
}

// read takes a request from the kernel into in, by way of the slot.
func (s *ledgerSlot) read(device int, in []byte) (int, error) {
	n, err := unix.Readv(device, [][]byte{s.head[:], in[notedSize:]})
	copy(in, s.head[:])
	return n, err
}
