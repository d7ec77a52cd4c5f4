-- Every operation on traces in Redis. ARGV[1] names the operation, and the rest are its arguments.
-- records.py describes the operations. A trace's key sorts by its time, so `ages` is sorted by text here.
--
--   documents        a hash: each trace, by its key
--   summaries        a hash: each trace as a listing shows it
--   labels           a hash: each trace's owner, request id and reply id, as a JSON array
--   by_owner         a sorted set, by text: a trace's owner, and its key
--   by_name          a sorted set, by text: one of a trace's three names, its owner, and its key
--   deleted_replies  a sorted set: the replies whose traces are refused, by the time of their deletion
local documents, summaries, labels, by_owner, by_name, deleted_replies = unpack(KEYS, OWN_KEYS)

-- Gives a trace's owner, its request's id and its reply's id.
local function labels_of(key)
  return unpack(cjson.decode(call('HGET', labels, key)))
end

-- Calls `change` with each sorted set that lists the trace, and its entry there.
local function each_entry(key, change)
  local owner, request_id, reply_id = labels_of(key)
  change(ages, key)
  change(by_owner, owner .. '\0' .. key)
  for _, name in ipairs({key, request_id, reply_id}) do
    if name ~= '' then
      change(by_name, name .. '\0' .. owner .. '\0' .. key)
    end
  end
end

local function key_in(entry)
  return string.match(entry, '[%w_]+$')
end

local function owner_of(key)
  local owner = labels_of(key)
  return owner
end

local function size_of(key)
  return call('HSTRLEN', documents, key) + call('HSTRLEN', summaries, key)
end

-- What sweeping.lua needs to know about traces.
local records = {}

function records.count(key)
  if call('HEXISTS', labels, key) == 1 then
    charge(owner_of(key), key, size_of(key))
  end
end

function records.has_uncounted()
  return call('SCARD', counted) < call('ZCARD', ages)
end

function records.expired(since)
  return call('ZRANGEBYLEX', ages, '-', '(' .. since, 'LIMIT', 0, SWEEP_BATCH)
end

function records.oldest_of(owner)
  local entry = first_entry_of(owner, by_owner)
  if not entry then
    return nil
  end
  return key_in(entry)
end

function records.remove(key)
  call('ZREM', ages, key)
  if call('HEXISTS', labels, key) == 0 then
    return
  end
  each_entry(key, function(set, entry) call('ZREM', set, entry) end)
  call('DECRBY', size, size_of(key))
  refund(owner_of(key), key, size_of(key))
  for _, hash in ipairs({documents, summaries, labels}) do
    call('HDEL', hash, key)
  end
end

local operations = {}

function operations.save(key, owner, request_id, reply_id, summary, document)
  if call('ZSCORE', deleted_replies, reply_id) then
    return
  end
  if call('HSETNX', documents, key, document) == 0 then
    return
  end
  call('HSET', summaries, key, summary)
  call('HSET', labels, key, cjson.encode({owner, request_id, reply_id}))
  call('INCRBY', size, #document + #summary)
  each_entry(key, function(set, entry) call('ZADD', set, 0, entry) end)
  records.count(key)
end

function operations.keys(name, owner)
  local start = name
  if owner then
    start = name .. '\0' .. owner
  end
  local found = call('ZREVRANGEBYLEX', by_name, '(' .. start .. '\1', '[' .. start .. '\0', 'LIMIT', 0, 100)
  for at, entry in ipairs(found) do
    found[at] = key_in(entry)
  end
  return found
end

function operations.document(key)
  return call('HGET', documents, key)
end

function operations.summaries(owner, since, before, limit)
  local start = owner .. '\0'
  local found = call('ZREVRANGEBYLEX', by_owner, '(' .. start .. before, '[' .. start .. since, 'LIMIT', 0, limit)
  for at, entry in ipairs(found) do
    local key = key_in(entry)
    found[at] = {key, call('HGET', summaries, key)}
  end
  return found
end

-- A full Redis lets a script add something only if its first write was a removal.
function operations.delete(reply_id, now, marks_since)
  call('ZREMRANGEBYSCORE', deleted_replies, '-inf', '(' .. marks_since)
  call('ZADD', deleted_replies, now, reply_id)
  for _, entry in ipairs(call('ZRANGEBYLEX', by_name, '[' .. reply_id .. '\0', '(' .. reply_id .. '\1')) do
    local key = key_in(entry)
    local _, _, own_reply_id = labels_of(key)
    if own_reply_id == reply_id then -- It may instead be a request that was given the same id.
      records.remove(key)
    end
  end
end

function operations.sweep(since, max_bytes)
  return sweep(records, since, max_bytes)
end

return operations[ARGV[1]](unpack(ARGV, 2))
