-- Every operation on thoughts in Redis. ARGV[1] names the operation, and the rest are its arguments.
-- records.py describes the operations. A thought's score in `ages` is the time of its last use.
--
--   sealed    a hash: each thought, encrypted, by its id
--   by_owner  a sorted set, by text: a thought's owner, the time of its last use, and its id
local sealed, by_owner = unpack(KEYS, OWN_KEYS)
local OVERHEAD = 500 -- about what a thought's entries in the sets take, in bytes

local function owner_of(id)
  return string.match(id, '^[^:]*')
end

local function entry_by_owner(id, used)
  return owner_of(id) .. '\0' .. string.format('%020.6f', used) .. '\0' .. id
end

local function size_of(id)
  return call('HSTRLEN', sealed, id) + OVERHEAD
end

local function list(id, now)
  call('ZADD', ages, now, id)
  call('ZADD', by_owner, 0, entry_by_owner(id, now))
end

-- Says whether the thought was listed.
local function unlist(id)
  local used = call('ZSCORE', ages, id)
  if not used then
    return false
  end
  call('ZREM', ages, id)
  call('ZREM', by_owner, entry_by_owner(id, used))
  return true
end

-- What sweeping.lua needs to know about thoughts.
local records = {}

function records.has_uncounted()
  return false
end

function records.expired(since)
  return call('ZRANGEBYSCORE', ages, '-inf', '(' .. since, 'LIMIT', 0, SWEEP_BATCH)
end

function records.oldest_of(owner)
  local entry = first_entry_of(owner, by_owner)
  return entry and string.match(entry, '%Z+$')
end

function records.remove(id)
  if unlist(id) then
    call('DECRBY', size, size_of(id))
    refund(owner_of(id), id, size_of(id))
    call('HDEL', sealed, id)
  end
end

local operations = {}

-- Each thought's id, text and time follow in ARGV.
function operations.save()
  for at = 2, #ARGV, 3 do
    local id = ARGV[at]
    records.remove(id)
    call('HSET', sealed, id, ARGV[at + 1])
    call('INCRBY', size, size_of(id))
    charge(owner_of(id), id, size_of(id))
    list(id, ARGV[at + 2])
  end
end

-- The ids follow in ARGV.
function operations.find(since, most_bytes)
  local room = tonumber(most_bytes)
  local found = {}
  for at = 4, #ARGV do
    local id = ARGV[at]
    local used = call('ZSCORE', ages, id)
    local thought = used and tonumber(used) >= tonumber(since) and call('HGET', sealed, id)
    if thought then
      room = room - #thought
      if room < 0 then
        break
      end
      found[#found + 1] = {id, used, thought}
    end
  end
  return found
end

-- The ids follow in ARGV.
function operations.renew(now)
  for at = 3, #ARGV do
    if unlist(ARGV[at]) then
      list(ARGV[at], now)
    end
  end
end

function operations.sweep(since, max_bytes)
  return sweep(records, since, max_bytes)
end

return operations[ARGV[1]](ARGV[2], ARGV[3])
